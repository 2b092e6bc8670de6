// The part of Metal's standard library that emitted kernels use, for clang on the host. It declares
// nothing else, and converts nothing implicitly that Metal does not. `Intrinsic` is defined above.

#define kernel
#define device __attribute__((address_space(1)))
#define constant const __attribute__((address_space(2)))
// One word, since it also names an attribute. It converts to no other space, nor to none.
#define threadgroup volatile

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef char char4 __attribute__((ext_vector_type(4)));
typedef uchar uchar4 __attribute__((ext_vector_type(4)));
typedef uint uint2 __attribute__((ext_vector_type(2)));
typedef uint uint3 __attribute__((ext_vector_type(3)));
typedef uint uint4 __attribute__((ext_vector_type(4)));
typedef ulong ulong2 __attribute__((ext_vector_type(2)));
#define uint2(x, y) (uint2{x, y})
#define uint4(x, y, z, w) (uint4{x, y, z, w})
#define ulong2(x, y) (ulong2{x, y})

// It compiles only between types of one size.
template <typename To, typename From> static To as_type(From value) {
    return __builtin_bit_cast(To, value);
}

extern "C" {
void (*gemmc_intrinsic)(uint index, uint* words);
}

namespace host {

static uint call(Intrinsic which, uint a = 0, uint b = 0, uint c = 0) {
    uint words[32];
    words[0] = a, words[1] = b, words[2] = c;
    gemmc_intrinsic(which, words);
    return words[0];
}

static uint thread_index_in_threadgroup() { return call(THREAD_INDEX); }
static uint thread_index_in_simdgroup() { return call(THREAD_INDEX) % 32; }
static uint simdgroup_index_in_threadgroup() { return call(THREAD_INDEX) / 32; }
static uint threads_per_simdgroup() { return 32; }
static uint3 threadgroup_position_in_grid() { return uint3{call(GROUP_X), call(GROUP_Y), 0}; }
// Kernels read only the width.
static uint3 threadgroups_per_grid() { return uint3{call(GRID_WIDTH), 0, 0}; }

// Where a lane's element of a matrix lies in memory.
static ulong offset(uint lane, uint element, ulong pitch, ulong2 origin, bool transposed) {
    const ulong row = lane / 4, column = lane % 4 * 2 + element;
    return (origin.y + (transposed ? column : row)) * pitch + origin.x + (transposed ? row : column);
}

}

struct half {
    ushort bits;
    half() = default;
    explicit half(float value) : bits(ushort(host::call(ROUND_HALF, as_type<uint>(value)))) {}
    explicit operator float() const { return as_type<float>(host::call(WIDEN_HALF, bits)); }
};

// Kernels use it only in matrices.
struct bfloat { ushort bits; };

struct half2 {
    half x, y;
    half2(half x, half y) : x(x), y(y) {}
};

static half2 operator+(half2 a, half2 b) {
    return as_type<half2>(host::call(ADD_HALVES, as_type<uint>(a), as_type<uint>(b)));
}

static half2 operator*(half2 a, half2 b) {
    return as_type<half2>(host::call(MULTIPLY_HALVES, as_type<uint>(a), as_type<uint>(b)));
}

namespace metal {

static uint min(uint a, uint b) { return a < b ? a : b; }
static uint max(uint a, uint b) { return a > b ? a : b; }
static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
static uint popcount(uint a) { return uint(__builtin_popcount(a)); }
static float fabs(float a) { return __builtin_fabsf(a); }
static float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

static half2 fma(half2 a, half2 b, half2 c) {
    return as_type<half2>(host::call(FMA_HALVES, as_type<uint>(a), as_type<uint>(b), as_type<uint>(c)));
}

// Outside this namespace these depend on the compiler's options, so they exist only here.
namespace precise {
static float fmin(float a, float b) { return b != b || a < b ? a : b; }
static float fmax(float a, float b) { return b != b || a > b ? a : b; }
static float divide(float a, float b) { return a / b; }
static float sqrt(float a) { return __builtin_sqrtf(a); }
static float exp2(float a) { return __builtin_exp2f(a); }
static float log2(float a) { return __builtin_log2f(a); }
}

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2 };
static mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }
static void threadgroup_barrier(mem_flags) { host::call(GROUP_BARRIER); }
static void simdgroup_barrier(mem_flags) { host::call(SIMD_BARRIER); }

// Blocks run one at a time, and a thread is never interrupted.
struct atomic_uint { uint value; };
enum memory_order { memory_order_relaxed };

static uint atomic_fetch_add_explicit(device atomic_uint* counter, uint amount, memory_order) {
    return (counter->value += amount) - amount;
}

static uint atomic_fetch_add_explicit(threadgroup atomic_uint* counter, uint amount, memory_order) {
    return (counter->value += amount) - amount;
}

template <typename T> static T simd_shuffle(T value, ushort lane) {
    return as_type<T>(host::call(GATHER, 4u * lane, as_type<uint>(value)));
}

template <typename T> static T simd_shuffle_xor(T value, ushort mask) {
    return simd_shuffle(value, ushort(host::thread_index_in_simdgroup() ^ mask));
}

static float simd_sum(float value) { return as_type<float>(host::call(SUM, as_type<uint>(value))); }

template <typename T> struct simdgroup_matrix { T elements[2]; };
typedef simdgroup_matrix<half> simdgroup_half8x8;
typedef simdgroup_matrix<bfloat> simdgroup_bfloat8x8;
typedef simdgroup_matrix<float> simdgroup_float8x8;

template <typename T, int Columns, int Rows>
static simdgroup_matrix<T> make_filled_simdgroup_matrix(T value) {
    static_assert(Columns == 8 && Rows == 8, "Metal's matrices are 8 x 8");
    return {{value, value}};
}

template <typename T>
static void simdgroup_load(simdgroup_matrix<T>& matrix, const threadgroup T* source, ulong pitch,
                           ulong2 origin = ulong2(0, 0), bool transposed = false) {
    const uint lane = host::thread_index_in_simdgroup();
    for (uint i = 0; i < 2; i++) {
        matrix.elements[i] = *(const T*)(ulong)&source[host::offset(lane, i, pitch, origin, transposed)];
    }
}

template <typename T>
static void simdgroup_store(simdgroup_matrix<T> matrix, threadgroup T* target, ulong pitch,
                            ulong2 origin = ulong2(0, 0), bool transposed = false) {
    const uint lane = host::thread_index_in_simdgroup();
    for (uint i = 0; i < 2; i++) {
        *(T*)(ulong)&target[host::offset(lane, i, pitch, origin, transposed)] = matrix.elements[i];
    }
}

template <typename T>
static void simdgroup_multiply_accumulate(simdgroup_float8x8& result, simdgroup_matrix<T> a,
                                          simdgroup_matrix<T> b, simdgroup_float8x8 c) {
    union {
        struct { simdgroup_matrix<T> a, b; simdgroup_float8x8 c; } operands;
        simdgroup_float8x8 sums;
        uint words[32];
    } exchanged;
    exchanged.operands = {a, b, c};
    const Intrinsic narrow = __is_same(T, bfloat) ? BFLOAT_PRODUCT : HALF_PRODUCT;
    gemmc_intrinsic(sizeof(T) == 2 ? narrow : FLOAT_PRODUCT, exchanged.words);
    result = exchanged.sums;
}

}
