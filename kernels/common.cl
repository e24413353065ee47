// Number types and elementwise mathematics, shared by the CPU and GPU kernels.
//
// The host defines DOUBLE (0 or 1) and WIDTH, the lanes of a `vec`. On a GPU, WIDTH is 1.
// Every fused multiply-add is explicit, so a number is computed the same way in any tile or lane.
#pragma OPENCL FP_CONTRACT OFF
#pragma clang diagnostic ignored "-Wconstant-logical-operand"  // some runtimes warn in spite of -w

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("nounroll")
#define SCALAR _Pragma("clang loop vectorize(disable) unroll(disable)")  // a vector gather is slower than its loads

#if DOUBLE
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define REAL double
#else
#define REAL float
#endif

#if WIDTH == 1
#define VECTOR(name) name
#else
#define VECTOR(name) JOIN(name, WIDTH)
#endif

typedef REAL real;
typedef VECTOR(REAL) vec;
typedef VECTOR(uint) bits;
#define as_bits JOIN(as_, VECTOR(uint))

#if WIDTH == 1
#define load(address) (*(address))
#define store(address, value) (*(address) = (value))
#elif NATIVE
// vload and vstore are library calls, which some compilers take apart lane by lane.
typedef vec __attribute__((aligned(4))) loose_vec;
#define load(address) (*(global const loose_vec *)(address))
#define store(address, value) (*(global loose_vec *)(address) = (value))
#else
#define load(address) VECTOR(vload)(0, address)
#define store(address, value) VECTOR(vstore)(value, 0, address)
#endif

// Stores just the first `count` lanes.
INLINE void store_first(global real *address, vec value, int count) {
#if NATIVE && defined(__AVX512F__) && WIDTH == 16
  __builtin_ia32_storeups512_mask((float *)(size_t)address, value, (ushort)((1 << count) - 1));
#else
  const union { vec all; real lane[WIDTH]; } lanes = {value};
  SCALAR for (int i = 0; i < count; i++) address[i] = lanes.lane[i];
#endif
}

// NATIVE means that the compiler targets the host's processor, so its built-in functions apply.
#if NATIVE
// Compile time grows faster than a function's size, and inlined code competes for registers. PoCL needs the `used`.
#define APART static __attribute__((noinline, used))
#define prefetch_line(address) __builtin_prefetch((const void *)(size_t)(address))
#if AMD  // where a prefetch to L2 often fetches nothing
#define prefetch_far prefetch_line
#else
#define prefetch_far(address) __builtin_prefetch((const void *)(size_t)(address), 0, 2)  // to L2 only
#endif
#else
#define APART static
#define prefetch_line(address)
#define prefetch_far(address)
#endif

#if NATIVE && defined(__x86_64__) && !defined(__FMA__)
#define multiply_add(a, b, c) ((a) * (b) + (c))  // fma would be emulated
#else
#define multiply_add(a, b, c) fma(a, b, c)
#endif

// A NaN in `a` survives, so that a diverged layer cannot hide behind a ReLU.
INLINE vec maximum(vec a, vec b) { return a < b ? b : a; }

#if NATIVE && defined(__AVX512F__) && WIDTH == 16
// The divider would spend longer on Adam's square root than the multipliers do on a batch of 32.
// One Newton step takes the 14-bit estimate to within an ulp.
INLINE vec square_root(vec x) {
  const vec inverse = __builtin_ia32_rsqrt14ps512_mask(maximum(x, (vec)FLT_MIN), (vec)0, (ushort)-1);
  const vec root = x * inverse;
  return fma(fma(-root, root, x), 0.5f * inverse, root);
}
#else
#define square_root sqrt
#endif

#if DOUBLE || WIDTH == 1
#define exponential exp
#define hyperbolic_tangent tanh
#else
// Some CPU runtimes compute exp and tanh one lane at a time.
// This returns p and sets `power` to 2^n, where exp(x) = 2^n (1 + p).
INLINE vec reduce_exponent(vec x, vec *power) {
  const vec shift = (vec)0x1.8p23f;  // adding it rounds to an integer, left in the low bits
  const vec shifted = multiply_add(x, (vec)M_LOG2E_F, shift);
  const vec n = shifted - shift;
  const vec r = multiply_add(n, (vec)-0x1.7f7d1cp-20f, multiply_add(n, (vec)-0x1.62e4p-1f, x));  // x - n ln 2
  *power = VECTOR(as_float)((VECTOR(as_int)(shifted) + 127) << 23);
  vec series = (vec)(1.0f / 5040);
  series = multiply_add(series, r, (vec)(1.0f / 720));
  series = multiply_add(series, r, (vec)(1.0f / 120));
  series = multiply_add(series, r, (vec)(1.0f / 24));
  series = multiply_add(series, r, (vec)(1.0f / 6));
  series = multiply_add(series, r, (vec)0.5f);
  return multiply_add(series * r, r, r);
}

INLINE vec limit(vec x, float bound) { return -maximum(-maximum(x, (vec)-bound), (vec)-bound); }

INLINE vec exponential(vec x) {
  vec power;
  const vec p = reduce_exponent(limit(x, 88.0f), &power);
  return multiply_add(p, power, power);
}

INLINE vec hyperbolic_tangent(vec x) {
  vec power;
  const vec p = reduce_exponent(2.0f * limit(x, 10.0f), &power);
  const vec minus_one = multiply_add(p, power, power - 1.0f);  // exp(2x) - 1, without cancellation
  return minus_one / (minus_one + 2.0f);
}
#endif
