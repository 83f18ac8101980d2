"""Benchmarks. Each module measures Trimtab and its peers in one run, so that their ratios hold on a noisy machine."""
