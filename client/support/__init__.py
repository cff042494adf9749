"""Small tools that the other client packages share."""
