// A program as data: words to patch, and then C functions to call. script.py lays it out.
#pragma once

#include <cstdint>

using Word = std::uint64_t;

// *word = values[index] + offset. An index past the values stands for the last of them, which is the stream.
struct Patch {
    Word* word;
    Word index, offset;
};

// A C function of at most three words, which returns 0 or an error code.
struct Call {
    int (*function)(Word, Word, Word);
    Word arguments[3];
};

struct Script {
    const Patch* patches;
    Word patch_count;
    const Call* calls;
    Word call_count, on_gpu;
};

// Returns the first error code. A script has room for one run's pointers at a time.
extern "C" __attribute__((visibility("default"))) int run_script(const Script* script, const Word* values, int count) {
    for (const Patch* patch = script->patches; patch < script->patches + script->patch_count; ++patch)
        *patch->word = values[patch->index < Word(count) ? patch->index : count - 1] + patch->offset;
    for (const Call* call = script->calls; call < script->calls + script->call_count; ++call)
        if (const int status = call->function(call->arguments[0], call->arguments[1], call->arguments[2]))
            return status;
    return 0;
}
