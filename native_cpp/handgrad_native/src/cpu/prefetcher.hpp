// Software prefetching: asks for a matrix a few cache lines at a time, so that it arrives while arithmetic goes on.
#pragma once

#include "cpu/scratch.hpp"

class Prefetcher {
  public:
    // All of `matrix` will have been asked for after `work` multiply-adds of whole vectors.
    void aim(Matrix matrix, double work) {
        if (matrix.is_transposed())
            matrix = matrix.T();
        const Index span = (matrix.columns - 1) * matrix.column_stride;
        row_ = matrix.data + smaller(0, span), row_stride_ = matrix.row_stride, rows_left_ = matrix.rows;
        length_ = std::abs(span) + 1, asked_ = 0, credit_ = 0;
        lines_for_work_ = Index(kWhole * matrix.rows * ceil_div(length_, kLine) / work) + 1;
    }

    void stop() { rows_left_ = 0; }

    // A kernel calls this every few hundred multiply-adds, with their number.
    INLINE void advance(Index work) {
        if (rows_left_ == 0)
            return;
        credit_ += work * lines_for_work_;
        Index asked = asked_;
        const Index end = smaller(length_, asked + credit_ / kWhole * kLine);
        for (credit_ -= (end - asked) * (kWhole / kLine); asked < end; asked += kLine)
            __builtin_prefetch(row_ + asked, 0, 2); // into L2
        asked_ = asked < length_ ? asked : 0;
        if (asked >= length_) {
            __builtin_prefetch(row_ + length_ - 1, 0, 2);
            row_ += --rows_left_ > 0 ? row_stride_ : 0;
        }
    }

  private:
    static constexpr Index kWhole = 1 << 16; // credit is counted in these parts of a line

    const float* row_ = nullptr;
    Index row_stride_ = 0, rows_left_ = 0, length_ = 0, asked_ = 0, credit_ = 0, lines_for_work_ = 0;
};
