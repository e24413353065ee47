"""The same training job in each library. Each runs in a process of its own."""
