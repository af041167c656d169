// A stand-in for libcuda that prints what would run. Every kernel takes a tensor map and one word, and a stream whose
// number is odd is being captured. It reads the arguments through the real header, so a wrong layout shows.
// It has three GPUs, of which the last is of another capability. A context is the number of its GPU, plus 1.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

namespace {

using Word = unsigned long long;
std::vector<std::string> nodes;
std::vector<Word> contexts{0};
CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

std::string text(void** arguments) {
    return std::to_string(*static_cast<Word*>(arguments[0])) + "," + std::to_string(*static_cast<Word*>(arguments[1]));
}

int driver_version() { return getenv("RECORDING_VERSION") ? atoi(getenv("RECORDING_VERSION")) : 13000; }
CUresult say(const std::string& line) { return puts(line.c_str()), fflush(stdout), CUDA_SUCCESS; }
std::string where() { return contexts.back() > 1 ? " on GPU " + std::to_string(contexts.back() - 1) : ""; }
CUresult succeed() { return CUDA_SUCCESS; }
CUresult if_relaxed() {
    return mode == CU_STREAM_CAPTURE_MODE_RELAXED ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

} // namespace

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* other) { return std::swap(mode, *other), CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return *count = 3, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice gpu) { return *value = gpu / 2, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice gpu) {
    return *context = CUcontext(Word(gpu) + 1), CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = CUcontext(contexts.back()), CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(Word(context)), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return contexts.pop_back(), CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule*, const void*) { return where().empty() ? if_relaxed() : say("loaded" + where()); }
CUresult cuGraphExecDestroy(CUgraphExec) { return if_relaxed() ? if_relaxed() : say("destroyed"); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    return *status = CUstreamCaptureStatus(Word(stream) % 2), CUDA_SUCCESS;
}
CUresult cuTensorMapReplaceAddress(CUtensorMap* map, void* address) { return memcpy(map, &address, 8), say("map"); }
CUresult cuDriverGetVersion(int* version) { return *version = driver_version(), CUDA_SUCCESS; }
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph, const CUgraphNode* before, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS*) {
    nodes.emplace_back(), *node = CUgraphNode(nodes.size());
    return count ? say("after " + std::to_string(Word(*before))) : CUDA_SUCCESS;
}
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* params) {
    return nodes[Word(node) - 1] = text(params->kernelParams), say("patch " + std::to_string(Word(node)));
}
CUresult cuGraphLaunch(CUgraphExec, CUstream stream) {
    std::string line = "graph" + where();
    for (const std::string& node : nodes)
        line += " " + node;
    return Word(stream) % 2 ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : say(line);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction, void** arguments, void**) {
    const bool overlaps = c->numAttrs && c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                          c->attrs->value.programmaticStreamSerializationAllowed;
    printf("<<<%ux%ux%u, %ux%ux%u, %u, %llu>>> ", c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
           c->blockDimZ, c->sharedMemBytes, Word(c->hStream));
    return say(text(arguments) + (overlaps ? " overlaps" : ""));
}

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t, CUdriverProcAddressQueryResult*) {
    if (version > driver_version()) // the caller asks for each function by the version that brought it
        return *function = nullptr, CUDA_ERROR_INVALID_VALUE;
    static void* self = dlopen("libcuda.so.1", RTLD_NOW);
    for (const char* suffix : {"", "_v2"})
        if ((*function = dlsym(self, (std::string(name) + suffix).c_str())))
            return CUDA_SUCCESS;
    return *function = reinterpret_cast<void*>(succeed), CUDA_SUCCESS;
}
