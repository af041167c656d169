"""What all pages and figures share: their two renderings, and their colours."""
