"""Evidence of what really ran: receipts, and the watching and sampling of attention calls."""
