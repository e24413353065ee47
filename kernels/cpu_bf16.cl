// bf16: two neighbouring terms of a sum are rounded into one 32-bit word, the earlier in its high half.
// A matmul on such words is one of half the depth, with `add_pairs` in place of the multiply-add.
//
// The instruction adds the high product and then the low one, rounding each time. So sums keep the order of k,
// and the result does not depend on which terms share a word, or on having the instruction.

#define as_vec JOIN(as_, VECTOR(float))
#define HIGH 0xffff0000u

#if NATIVE
typedef VECTOR(ushort) __attribute__((aligned(2))) halves;
#define store_halves(address, value) (*(global halves *)(address) = __builtin_convertvector(value, VECTOR(ushort)))
#else
#define store_halves(address, value) VECTOR(vstore)(JOIN(convert_, VECTOR(ushort))(value), 0, address)
#endif

INLINE vec add_pairs(vec a, vec b, vec sum) {
#if HAS_BF16
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  sum = multiply_add(as_vec(as_bits(a) & HIGH), as_vec(as_bits(b) & HIGH), sum);
  return multiply_add(as_vec(as_bits(a) << 16), as_vec(as_bits(b) << 16), sum);
#endif
}

// The high halves are the nearest bf16 numbers, with ties to even.
INLINE bits rounded(global const real *source) {
  const bits exact = as_bits(load(source));
  return exact + 0x7fff + (exact >> 16 & 1);
}

// Pairs each row with the next. An odd one out gets zeros.
static void pair_down(const Memory *memory, RECORD(Pair) op, int step) {
  global const real *source = locate(memory, op->source, step);
  global real *out = locate(memory, op->out, step);
  const long rows = op->rows, columns = op->columns, stride = op->source.stride, out_stride = op->out.stride;
  for (long row = 0; row < rows; row += 2, source += 2 * stride, out += out_stride)
    for (long c = 0; c < columns; c += WIDTH) {
      const bits low = row + 1 < rows ? rounded(source + stride + c) >> 16 : (bits)0;
      store(out + c, as_vec((rounded(source + c) & HIGH) | low));
    }
}

// Pairs the numbers along each row, into `out` from its term `first_term` on. A zero follows the last.
// Term k is the 16 bits at k ^ 1.
static void pair_along(const Memory *memory, RECORD(Pair) op, int step) {
  global const real *source = locate(memory, op->source, step);
  global ushort *out = (global ushort *)locate(memory, op->out, step);
  const long rows = op->rows, columns = op->columns, stride = op->source.stride, out_stride = 2 * op->out.stride;
  const long first = op->first_term;
  for (long row = 0; row < rows; row++, source += stride, out += out_stride) {
    if (first % 2) out[first ^ 1] = rounded(source).s0 >> 16;
    for (long c = first % 2; c < columns; c += WIDTH) {
      const bits terms = rounded(source + c) >> 16;
      bits swapped;
      swapped.even = terms.odd, swapped.odd = terms.even;
      store_halves(out + first + c, swapped);
    }
    out[(first + columns) ^ 1] = 0;
  }
}
