// How a matmul is cut into tiles, and their layout in shared memory.
#pragma once

#include "cuda/stage.cuh"

constexpr int kFragment = 16; // WMMA multiplies 16 × 16 matrices
constexpr int kChunk = 8;     // the operands in 16 bytes

// A block makes kRows × kColumns results, kSizeK terms at a step, with room for the tiles of kStages steps.
template <int kTileRows, int kTileColumns, int kTileK, int kWarpRows, int kWarpColumns, int kTilesAtOnce>
struct TileConfig {
    static constexpr int kRows = kTileRows, kColumns = kTileColumns, kSizeK = kTileK, kStages = kTilesAtOnce;
    static constexpr int kDown = kWarpRows / kFragment, kAcross = kWarpColumns / kFragment; // a warp's fragments
    static constexpr int kWarpsAcross = kColumns / kWarpColumns, kThreads = kWarp * kWarpsAcross * kRows / kWarpRows;

    // The results take the operands' place. Their rows are padded too, where that takes no more room.
    static constexpr int kOperandBytes = kStages * (kRows + kColumns + 2 * kChunk) * (kSizeK + kChunk) * 2;
    static constexpr int kPitch = 4 * kRows * (kColumns + 4) <= kOperandBytes ? kColumns + 4 : kColumns;
    static constexpr int kResultBytes = 4 * kRows * kPitch;
    static constexpr int kSharedBytes = kOperandBytes > kResultBytes ? kOperandBytes : kResultBytes;
};

// kSide rows of a (or columns of b) by kSizeK, in kPanels that each hold an equal share of those rows. A panel keeps
// the layout that it has in global memory, in lines that run either along K or across it.
template <int kSide, int kSizeK, bool kLinesAlongK, int kPanels = 1> struct Tile {
    static constexpr bool kAlongK = kLinesAlongK;
    static constexpr int kPanelSide = kSide / kPanels;
    static constexpr int kLines = kAlongK ? kPanelSide : kSizeK, kLength = kAlongK ? kSizeK : kPanelSide;
    static constexpr int kPitch = kLength + kChunk; // the padding spreads a fragment's lines over all the banks
    static constexpr int kPanelValues = kLines * kPitch, kValues = kPanels * kPanelValues;

    static DEVICE int place(unsigned side, int size_k) {
        const int panel = kPanels > 1 ? side / kPanelSide : 0, within = side - panel * kPanelSide;
        return panel * kPanelValues + (kAlongK ? within * kPitch + size_k : size_k * kPitch + within);
    }
};

// A block's tiles along K. The splits of K are interleaved, and go from the last tile to the first, because the end of
// a batch is what the previous pass has left in the cache.
struct KTiles {
    int steps, blocks, next; // `next` numbers a tile, and is negative after this block's last

    DEVICE KTiles(const Grid& grid, const Block& block, int size_k)
        : steps(grid.block_k / size_k), blocks(ceil_div(grid.size_k, grid.block_k)),
          next((steps - 1) * blocks + block.size_k.index) {}
};
