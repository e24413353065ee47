// The matmul of kernels that lay out small matrices for themselves.

#define TWO_VECTORS (2 * WIDTH)
#define STRIPE (PANEL == 2 ? 6 : 8)  // rows of a tile

// A matrix that is read one number at a time.
typedef struct {
  global const real *first;
  long row_step, term_step;
} Numbers;

// out = a b, or out += a b, for TWO_VECTORS columns. It may read up to STRIPE - 1 rows too many of `out`.
APART void small_product(global real *out, long out_stride, Numbers a, global const real *b, long b_stride, int rows,
                         int depth, bool adds) {
#define FOR_STRIPE UNROLL for (int r = 0; r < STRIPE; r++)
#define FOR_HALVES UNROLL for (int v = 0; v < 2; v++)
  ROLLED for (int row = 0; row < rows; row += STRIPE, out += STRIPE * out_stride) {
    vec sums[STRIPE][2];
    global const real *starts[STRIPE], *terms = b;
    FOR_STRIPE starts[r] = a.first + min(row + r, rows - 1) * a.row_step;
    if (adds) { FOR_STRIPE FOR_HALVES sums[r][v] = load(out + r * out_stride + v * WIDTH); }
    else { FOR_STRIPE FOR_HALVES sums[r][v] = (vec)0; }
    ROLLED for (long k = 0, at = 0; k < depth; k++, at += a.term_step, terms += b_stride) {
      const vec term[2] = {load(terms), load(terms + WIDTH)};
      FOR_STRIPE FOR_HALVES sums[r][v] = multiply_add((vec)starts[r][at], term[v], sums[r][v]);
    }
    FOR_STRIPE if (row + r < rows) FOR_HALVES store(out + r * out_stride + v * WIDTH, sums[r][v]);
  }
}
