// A matmul on one panel of VECTORS vectors of columns. The host repeats this file for each width and kind.
//
// It covers the rows with the tallest tiles that the registers hold, and the rest with tiles of 4 and 1.

APART void NAME(Product *p, int rows) {
  if (GRADIENT) p->next_stride = min(64, (int)(TALL * VECTORS * sizeof(vec) + p->depth - 1) / p->depth);
  ROLLED for (int row = 0, height; row < rows; row += height) {
    vec spilled[TALL * VECTORS];
    const int left = rows - row;
    // Each gradient tile fetches the weights and state of the one after it.
    if (GRADIENT) p->next = (global const char *)(p->out + (row + TALL) * (long)(VECTORS * WIDTH));
    if (left >= TALL && (TALL == 8 || left != 8)) height = TALL, JOIN(NAME, _tall)(p, row, spilled);
    else if (left >= 4) height = 4, JOIN(NAME, _four)(p, row, spilled);
    else height = 1, JOIN(NAME, _one)(p, row, spilled);
#if !GRADIENT
    if (SKIPS_ZEROS && p->last_a) ROLLED for (int r = 0; r < height; r++) FOR_VECTORS {
      vec *sum = spilled + r * VECTORS + v;
      *sum = multiply_add((vec)p->last_a[row + r], load(p->last_b + v * WIDTH), *sum);
    }
    finish_tile(p, row, height, VECTORS, spilled, VECTORS);
#endif
  }
}
