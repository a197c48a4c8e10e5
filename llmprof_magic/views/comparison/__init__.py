"""A comparison as a table, charts and a card."""
