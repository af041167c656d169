// Takes a batch through the network. Rows meet only in sums over the batch, which leaves two ways to do it.
//
// If the weights and their gradients fit the L2 cache, each thread takes a few rows at a time through every kernel,
// forward and backward. Then x is read from memory once, no activation ever leaves the cache, and no thread waits for
// another until their sums are added up. Otherwise the whole batch is one block, and all threads share each kernel.
#pragma once

#include <algorithm>

#include "cpu/team.hpp"

struct Inputs {
    const Matrix* parameters;
    Matrix x, y;
    const DropoutKey* keys; // one for each dropout site
};

// Some rows of the batch, and what their thread keeps from one block to the next.
class alignas(64) Block {
  public:
    Team* team = nullptr;
    Index top = 0, rows = 0;

    Matrix rows_of(const Matrix& whole) const { return whole.cut_rows(top, rows); }

    // The right operand of a matmul. If many blocks will read it, it is packed once for them all.
    Matrix weights(const Matrix& w) {
        if (is_whole_batch_ || (w.columns <= 4 && w.T().has_contiguous_rows()))
            return w;
        if (is_first_) {
            kept_.push_back({memory_.matrix(w.rows, w.columns), {}});
            copy(w, kept_.back().own);
        }
        return kept_[next_++].own;
    }

    // Where this block adds its terms of a sum over the batch. The first share of the rows has the total itself.
    Output sum(const Matrix& total) {
        if (is_first_share_)
            return {total, !is_first_};
        if (is_first_ && total.is_column_major())
            kept_.push_back({memory_.columns(total.rows, total.columns), total});
        else if (is_first_)
            kept_.push_back({memory_.matrix(total.rows, total.columns), total});
        return {kept_[next_++].own, !is_first_};
    }

  private:
    friend class Batch;

    struct Kept {
        Matrix own, total; // weights have no total
    };

    Scratch memory_;
    std::vector<Kept> kept_; // every block asks for the same things in the same order
    std::size_t next_ = 0;
    bool is_whole_batch_ = false, is_first_share_ = false, is_first_ = false;
};

class Batch {
  public:
    // `shared_floats` counts the weights and the sums that every block uses, and `row_floats` all that a row needs.
    void for_each_block(Team& team, const Matrix& x, Index shared_floats, Index row_floats,
                        const Callback<Block&>& body) {
        const double row_work = double(shared_floats) / kLanes + row_floats / 8.0;
        const bool fits = shared_floats <= kL2Floats * 3 / 4;
        const Index most_shares = ceil_div(x.rows, 16); // each packs the weights, and has sums of its own
        const Partition shares(x.rows, fits ? smaller(team.tasks_for(x.rows * row_work), most_shares) : 1, 8);
        const Index most_rows = fits ? rows_of_a_block(shared_floats, row_floats) : x.rows;
        if (Index(blocks_.size()) < shares.count)
            blocks_.resize(shares.count);

        // A share is fixed by its number and not by the thread that takes it, so the same inputs give the same bits.
        const auto run_share = [&](Team& runner, Index share) {
            const Index top = share * shares.length, end = smaller(x.rows, top + shares.length);
            Block& block = blocks_[share];
            block.team = &runner, block.is_whole_batch_ = !fits, block.is_first_share_ = share == 0;
            block.memory_.clear(), block.kept_.clear();
            for (block.top = top; block.top < end; block.top += block.rows) {
                const Scratch::Scope scope(runner.scratch);
                block.rows = smaller(most_rows, end - block.top), block.is_first_ = block.top == top, block.next_ = 0;
                if (const Index next = block.top + block.rows; next < end)
                    runner.prefetcher.aim(x.cut_rows(next, smaller(most_rows, end - next)),
                                          1 + block.rows * shared_floats / kLanes);
                body(block);
                runner.prefetcher.stop();
            }
        };
        if (fits)
            team.share(shares.count, run_share);
        else
            run_share(team, 0);
        if (shares.count > 1)
            add_up(team, shares.count, shared_floats);
    }

  private:
    // Each block goes over all the weights, so it has as many rows as the cache has room for, in whole tiles.
    static Index rows_of_a_block(Index shared_floats, Index row_floats) {
        const Index rows = std::clamp<Index>(smaller(kL2Floats / 2, kL2Floats - shared_floats) / row_floats, 8, 192);
        return rows >= 24 ? rows / 24 * 24 : rows / 8 * 8;
    }

    void add_up(Team& team, Index shares, Index shared_floats) {
        const Index tasks = team.tasks_for(double(shares - 1) * shared_floats / 4, 1);
        team.share(tasks, [&](Team&, Index task) {
            for (std::size_t k = 0; k < blocks_[1].kept_.size(); ++k) {
                const Matrix& total = blocks_[1].kept_[k].total;
                const Index rows = ceil_div(total.rows, tasks), top = task * rows;
                for (Index share = 1; share < shares && top < total.rows; ++share)
                    store_or_add(blocks_[share].kept_[k].own.cut_rows(top, rows), {total.cut_rows(top, rows), true});
            }
        });
    }

    std::vector<Block> blocks_;
};
