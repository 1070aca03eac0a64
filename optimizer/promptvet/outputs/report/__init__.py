"""A run as one HTML file that needs no network, or as short Markdown for a pull request."""
