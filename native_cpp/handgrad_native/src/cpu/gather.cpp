// Makes a training batch: gathers rows of a data set, fills in their missing numbers, and standardises them.
// It stands where a generated model does, so that it runs on the same threads as the step.
#include "cpu/batch.hpp"

constexpr int kParameters = 5, kGradients = 1, kDropoutSites = 0, kFreeSizes = 1;
constexpr bool kHasPasses = false;

struct Sizes {
    Index element_bytes; // of the data set, which holds uint8, float16 or float32
};

template <class Element> INLINE IntLanes load_integers(const Element* source, Index count) {
    Element narrow[kLanes] = {};
    std::int32_t wide[kLanes];
    std::memcpy(narrow, source, count * sizeof(Element));
    for (int lane = 0; lane < kLanes; ++lane)
        wide[lane] = narrow[lane];
    return (IntLanes)load_lanes(reinterpret_cast<float*>(wide));
}

INLINE Lanes load_values(const float* source, Index count) { return load_lanes(source, count); }

INLINE Lanes load_values(const std::uint8_t* source, Index count) {
    return __builtin_convertvector(load_integers(source, count), Lanes);
}

// float16 has 13 fewer bits of fraction, and its exponent's bias is smaller by 112.
INLINE Lanes load_values(const std::uint16_t* source, Index count) {
    const IntLanes bits = load_integers(source, count), size = bits & 0x7FFF;
    const IntLanes normal = size < 0x7C00 ? (size << 13) + (112 << 23) : size << 13 | 0x7F800000;
    const IntLanes subnormal = (IntLanes)(__builtin_convertvector(size, Lanes) * 0x1p-24f);
    return (Lanes)((WordLanes)(size < 0x400 ? subnormal : normal) | (WordLanes)bits >> 15 << 31);
}

// out[i] = (data[picks[i]], with `fill` for NaN, − shift) factor.
template <class Element> void gather_rows(Team& team, const Matrix* given, const Matrix& out) {
    const Index width = out.columns, ahead = 1 + 4096 / (width * sizeof(Element));
    const Partition share(out.rows, team.tasks_for(2.0 * out.rows * width, 1));
    team.share(share.count, [&](Team&, Index task) {
        const auto* data = reinterpret_cast<const Element*>(given[0].data);
        const auto* picks = reinterpret_cast<const std::int32_t*>(given[1].data);
        const float *fill = given[2].data, *shift = given[3].data, *factor = given[4].data;
        for (Index row = task * share.length, end = smaller(out.rows, row + share.length); row < end; ++row) {
            const Element *from = data + picks[row] * width,
                          *next = data + picks[smaller(row + ahead, end - 1)] * width;
            const auto convert = [=, to = out.at(row, 0)](Index j, Index count) ALWAYS_INLINE {
                __builtin_prefetch(next + j); // the hardware cannot guess the next row
                const Lanes values = load_values(from + j, count);
                const Lanes filled = values == values ? values : load_lanes(fill + j, count);
                store_lanes(to + j, (filled - load_lanes(shift + j, count)) * load_lanes(factor + j, count), count);
            };
            Index j = 0;
            for (const Index last = width - kLanes; j <= last; j += kLanes)
                convert(j, kLanes);
            if (j < width)
                convert(j, width % kLanes);
        }
    });
}

struct CpuModel {
    Team team;

    explicit CpuModel(ThreadPool& pool) : team(pool) {}

    float step(const Sizes& sizes, const Inputs& inputs, const Matrix* out) {
        const auto gather = sizes.element_bytes == 1   ? gather_rows<std::uint8_t>
                            : sizes.element_bytes == 2 ? gather_rows<std::uint16_t>
                                                       : gather_rows<float>;
        gather(team, inputs.parameters, *out);
        return 0;
    }
};

#include "cpu/entry.hpp"
