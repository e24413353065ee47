"""What every part uses: arrays, ranges, seeds, files, and the machine's limits."""
