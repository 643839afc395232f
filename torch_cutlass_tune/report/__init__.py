"""What stored decisions say: as data, as a table, and as a page with plots."""
