// What one core can do at best, for the benchmark to compare with.

// Multiply-adds that depend on nothing but registers.
APART void multiply_and_add(global real *data, int turns) {
  vec sums[CHAINS];
  const vec x = load(data), y = load(data + WIDTH);
  UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = load(data + (2 + i) * WIDTH);
  for (int turn = 0; turn < turns; turn++)
    UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = multiply_add(sums[i], x, y);
  UNROLL for (int i = 0; i < CHAINS; i++) store(data + (2 + i) * WIDTH, sums[i]);
}

// Reads and rewrites an array, as an optimizer must.
APART void read_and_write(global real *data, int turns, long numbers) {
  for (int turn = 0; turn < turns; turn++)
    for (long i = 0; i < numbers; i += WIDTH) {
      prefetch_far(data + i + 1024);
      store(data + i, load(data + i) + (real)turn);
    }
}

// PoCL would put a loop over the work-items within each loop of a kernel's own body.
kernel void arithmetic(global real *data, int turns) { multiply_and_add(data, turns); }
kernel void traffic(global real *data, int turns, long numbers) { read_and_write(data, turns, numbers); }
