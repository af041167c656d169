// A program as data: steps that each patch some words, and then call a C function. script.py lays it out.
#pragma once

#include <cstdint>

using Word = std::uint64_t;

// *word = values[index] + offset. An index past the values stands for the last of them, which is the stream.
struct Patch {
    Word* word;
    Word index, offset;
    Word last; // what this step wrote the last time. Another step may have written the word since
};

// A C function of at most four words, which returns 0 or an error code.
struct Call {
    int (*function)(Word, Word, Word, Word);
    Word arguments[4];
};

enum Mode : Word { kEager = 1, kCapturing = 2 }; // whether the stream runs its work, or records it into a CUDA graph

struct Step {
    Patch* patches;
    Word patch_count;
    const Call* call;
    Word modes;
    Word is_lasting; // whether the call's effect lasts, so that it is not made again with the same words
    Word is_done;
};

struct Script {
    Step* steps;
    Word step_count, on_gpu;
    int (*is_capturing)(Word stream, int* status); // cuStreamIsCapturing, or null if no step depends on it
};

// Returns the first error code. A script has room for one run's pointers at a time.
extern "C" __attribute__((visibility("default"))) int run_script(const Script* script, const Word* values, int count) {
    int capturing = 0;
    if (const int status = script->is_capturing ? script->is_capturing(values[count - 1], &capturing) : 0)
        return status;
    for (Step* step = script->steps; step < script->steps + script->step_count; ++step) {
        if (!(step->modes & (capturing ? kCapturing : kEager)))
            continue;
        for (Patch* patch = step->patches; patch < step->patches + step->patch_count; ++patch) {
            const Word word = values[patch->index < Word(count) ? patch->index : count - 1] + patch->offset;
            step->is_done &= word == patch->last;
            *patch->word = patch->last = word;
        }
        if (step->is_done)
            continue;
        const Word* arguments = step->call->arguments;
        if (const int status = step->call->function(arguments[0], arguments[1], arguments[2], arguments[3]))
            return status;
        step->is_done = step->is_lasting;
    }
    return 0;
}
