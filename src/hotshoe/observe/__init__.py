"""What really ran: receipts, and the ways of watching calls."""
