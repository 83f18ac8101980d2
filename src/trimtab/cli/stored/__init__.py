"""The models on this machine's disk, for `trimtab list` and `trimtab rm`: downloads from the Hub, and imports."""
