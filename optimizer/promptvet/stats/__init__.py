"""Statistics on plain numbers: bounds, paired differences and stratified sampling."""
