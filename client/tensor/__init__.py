"""The tensor: its storage, views, operators and writes."""
