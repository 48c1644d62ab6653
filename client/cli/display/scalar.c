#include "display/scalar.h"

#include "base.h"
#include "phrase.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

enum special_values {
    AS_IEEE_754,
    NAN_IS_ALL_ONES,
    NAN_IS_MINUS_ZERO,
    ALL_FINITE,
};

/* The floats that C has no type for. */
static const struct narrow_float {
    const char *name;
    int exponent_bits;
    int mantissa_bits;
    int bias;
    enum special_values specials;
} narrow_floats[] = {
    { "float16", 5, 10, 15, AS_IEEE_754 },
    { "bfloat16", 8, 7, 127, AS_IEEE_754 },
    { "float8_e3m4", 3, 4, 3, AS_IEEE_754 },
    { "float8_e4m3", 4, 3, 7, AS_IEEE_754 },
    { "float8_e4m3b11fnuz", 4, 3, 11, NAN_IS_MINUS_ZERO },
    { "float8_e4m3fn", 4, 3, 7, NAN_IS_ALL_ONES },
    { "float8_e4m3fnuz", 4, 3, 8, NAN_IS_MINUS_ZERO },
    { "float8_e5m2", 5, 2, 15, AS_IEEE_754 },
    { "float8_e5m2fnuz", 5, 2, 16, NAN_IS_MINUS_ZERO },
    { "float8_e8m0fnu", 8, 0, 127, NAN_IS_ALL_ONES },
    { "float6_e2m3fn", 2, 3, 1, ALL_FINITE },
    { "float6_e3m2fn", 3, 2, 3, ALL_FINITE },
    { "float4_e2m1fn", 2, 1, 1, ALL_FINITE },
};

/* Reads the `index`th field of `width` bits, at most 64. A negative index lies before `data`. */
static uint64_t read_field(const uint8_t *data, int64_t index, int width)
{
    uint64_t field = 0;

    for (int i = 0; i < width; i++) {
        int64_t position = index * width + i;
        int64_t within_byte = position & 7;

        field |= (uint64_t)(data[(position - within_byte) / 8] >> within_byte & 1) << i;
    }
    return field;
}

static double decode_narrow(const struct narrow_float *type, unsigned bits)
{
    unsigned implicit_one = 1U << type->mantissa_bits;
    unsigned sign_bit = implicit_one << type->exponent_bits;
    unsigned magnitude = bits & (sign_bit - 1);
    unsigned mantissa = bits & (implicit_one - 1);
    int exponent = (int)(magnitude >> type->mantissa_bits);
    double sign = bits & sign_bit ? -1 : 1;

    if (type->specials == AS_IEEE_754 && magnitude >= sign_bit - implicit_one)
        return mantissa ? NAN : sign * INFINITY;
    if ((type->specials == NAN_IS_ALL_ONES && magnitude == sign_bit - 1) ||
        (type->specials == NAN_IS_MINUS_ZERO && bits == sign_bit))
        return NAN;

    /* A type that is all exponent has neither zero nor subnormals. */
    if (exponent == 0 && type->mantissa_bits)
        return sign * ldexp(mantissa, 1 - type->bias - type->mantissa_bits);
    return sign * ldexp(implicit_one + mantissa, exponent - type->bias - type->mantissa_bits);
}

/* Uses no more digits than it takes to tell the value from its neighbours of `width` bits. */
static struct scalar_text format_number(double value, int width)
{
    struct scalar_text number = { "nan" };

    for (int digits = width == 64 ? DBL_DIG : FLT_DIG; !isnan(value); digits++) {
        snprintf(number.text, sizeof number.text, "%.*g", digits, value);
        if (width < 32 ||
            (width == 32 ? strtof(number.text, NULL) : strtod(number.text, NULL)) == value)
            break;
    }
    return number;
}

/* Formats a value of one lane and at most 64 bits that is not complex. */
static struct scalar_text format_real(DLDataType dtype, uint64_t bits)
{
    union {
        uint64_t bits;
        float float32;
        double float64;
    } value = { bits };
    struct phrase name = phrase_dtype(dtype);
    struct scalar_text result;

    if (dtype.code == kDLFloat && dtype.bits >= 32)
        return format_number(dtype.bits == 32 ? value.float32 : value.float64, dtype.bits);
    for (size_t i = 0; i < ARRAY_SIZE(narrow_floats); i++)
        if (strcmp(name.text, narrow_floats[i].name) == 0)
            return format_number(decode_narrow(&narrow_floats[i], (unsigned)bits), dtype.bits);

    if (dtype.code == kDLInt) {
        uint64_t sign_bit = UINT64_C(1) << (dtype.bits - 1);

        snprintf(result.text, sizeof result.text, "%" PRId64,
                 (int64_t)((bits ^ sign_bit) - sign_bit));
    } else if (dtype.code == kDLUInt) {
        snprintf(result.text, sizeof result.text, "%" PRIu64, bits);
    } else if (strcmp(name.text, "bool") == 0) {
        snprintf(result.text, sizeof result.text, "%s", bits ? "True" : "False");
    } else {
        snprintf(result.text, sizeof result.text, "%#" PRIx64, bits);
    }
    return result;
}

struct scalar_text scalar_format(DLDataType dtype, const void *data, int64_t index)
{
    struct scalar_text result;

    dtype.lanes = 1;
    if (dtype.code != kDLComplex && dtype.bits <= 64)
        return format_real(dtype, read_field(data, index, dtype.bits));

    DLDataType half = { kDLFloat, dtype.bits / 2, 1 };
    uint64_t low = read_field(data, 2 * index, half.bits);
    uint64_t high = read_field(data, 2 * index + 1, half.bits);
    if (dtype.code != kDLComplex) {
        snprintf(result.text, sizeof result.text, "0x%016" PRIx64 "%016" PRIx64, high, low);
        return result;
    }

    struct scalar_text imaginary = format_real(half, high);
    snprintf(result.text, sizeof result.text, "%.30s%s%.30sj", format_real(half, low).text,
             imaginary.text[0] == '-' ? "" : "+", imaginary.text);
    return result;
}
