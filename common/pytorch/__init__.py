"""What the `tele` device and its workers share. It imports torch, so nothing imports it until either is used."""
