// ROWS x VECTORS sums of a matmul, kept in registers. The host repeats this file for each size (see cpu_source.py).
// With its bounds as numbers, it compiles much faster than one function that is inlined with constants.
//
// A GRADIENT tile steps a panel of weights straight from its registers. Any other leaves its sums in `spilled`.

INLINE void NAME(Product *p, int row, vec *spilled) {
  vec sums[ROWS][VECTORS];
  global const real *a[ROWS];
  FOR_ROWS a[r] = p->a + p->a_rows[row + r];
  if (p->start) {
    global const real *start = p->start + row * p->start_stride;
    FOR_ROWS FOR_VECTORS sums[r][v] = load(start + r * p->start_stride + v * WIDTH);
  } else {
    FOR_ROWS FOR_VECTORS sums[r][v] = (vec)0;
  }

  global const real *b = p->b;
  global const char *next = p->next;
  global const int *depths = p->a_depths + p->depth;
  const long b_stride = p->b_stride, next_stride = p->next_stride, spacing = p->state_spacing;
  // A narrow tile is limited by its loads, so it prefetches before its loop. So does any gradient tile on AVX2.
  enum { narrow = 2 * VECTORS <= PANEL, early = narrow || (GRADIENT && PANEL == 2), streams = 1 + GRADIENT * STATES };
#define PREFETCH_NEXT(bytes)                                                                  \
  UNROLL for (int i = 0; i < streams; i++) prefetch_far(next + i * spacing * sizeof(real)); \
  next += bytes
  if (early && GRADIENT) UNROLL for (int n = 0; n < ROWS * (narrow ? VECTORS : 1); n++) {
    PREFETCH_NEXT((narrow ? 1 : VECTORS) * sizeof(vec));
  }
  long k = -p->depth;
  ROLLED do {
    const long at = depths[k];
    vec weights[VECTORS];
    FOR_VECTORS weights[v] = load(b + v * WIDTH);
    FOR_ROWS {
      const vec x = (vec)a[r][at];
      FOR_VECTORS {
        sums[r][v] = PAIRED ? add_pairs(x, weights[v], sums[r][v]) : multiply_add(x, weights[v], sums[r][v]);
        pin_vector(sums[r][v]);
      }
    }
    if (!early) {
      PREFETCH_NEXT(next_stride);
      pin_pointer(next);
    } else if (narrow && GRADIENT) {
      prefetch_far(a[0] + at + 32);
    }
    b += b_stride;
    pin_pointer(b);
  } while (++k);
  p->next = next;
  if (SKIPS_ZEROS && GRADIENT && p->last_a) FOR_ROWS FOR_VECTORS
    sums[r][v] = multiply_add((vec)p->last_a[row + r], load(p->last_b + v * WIDTH), sums[r][v]);

#if GRADIENT
  real factors[FACTORS];
  UNROLL for (int i = 0; i < FACTORS; i++) factors[i] = p->factors[i];
  global real *out = p->out + row * (long)(VECTORS * WIDTH);
  FOR_ROWS FOR_VECTORS step_weights(sums[r][v], out + (r * VECTORS + v) * WIDTH, spacing, factors);
#else
  FOR_ROWS FOR_VECTORS spilled[r * VECTORS + v] = sums[r][v];
#endif
}
