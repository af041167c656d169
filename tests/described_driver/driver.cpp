// A stand-in for libnvidia-ml and libcuda, which the real nvidia-ml-py and cuda-bindings load. It describes GPUs and
// runs nothing on them: every other call of the driver fails, as a kernel does on a GPU that it was not built for.
//
//   DESCRIBED_CARDS    "name:capability;…", in NVML's order. A GPU named "lost" cannot be opened, and one named
//                      "mute" supports no reading.
//   DESCRIBED_DRIVER   the driver's version
//   DESCRIBED_OFFER    the GPUs that CUDA offers, in its order, as one digit each
//   DESCRIBED_PINNED   the bytes of host memory that may be pinned. Without it, no context can be made.
//   DESCRIBED_USERS    a file with a line "pid percent" for each process on the GPU. Without it, as under WSL, only
//                      the whole GPU's use is told, which is DESCRIBED_PERCENT.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace {

constexpr int kNotSupported = 3, kNotFound = 6, kLost = 15;      // nvmlReturn_t
constexpr int kNoDevice = 100, kNoBinary = 209;                  // CUresult
constexpr int kShared = 97, kMajor = 75, kMinor = 76, kSms = 16; // CUdevice_attribute
constexpr int kTooSmall = 7;                                     // nvmlReturn_t
constexpr unsigned long long kMemory = 8ull << 30;
size_t pinned = 0;

struct Card {
    std::string name;
    int capability;
};

Card card(size_t index) {
    std::istringstream list(getenv("DESCRIBED_CARDS"));
    std::string entry;
    for (size_t i = 0; i <= index; ++i) {
        if (!std::getline(list, entry, ';'))
            return {"", 0};
    }
    return {entry.substr(0, entry.find(':')), std::stoi(entry.substr(entry.find(':') + 1))};
}

int support(size_t handle) { return card(handle - 1).name == "mute" ? kNotSupported : 0; }

// Fills an array of NVML's structs, each of `words` 32-bit words that start with a process id.
int list_users(unsigned* count, unsigned* structs, int words, int percent_word) {
    if (!getenv("DESCRIBED_USERS"))
        return kNotSupported;
    std::ifstream file(getenv("DESCRIBED_USERS"));
    std::vector<unsigned> found;
    for (unsigned pid, percent; file >> pid >> percent;) {
        found.resize(found.size() + words);
        found.end()[-words] = pid, found.end()[percent_word - words] = percent;
    }
    *count = found.size() / words;
    if (structs)
        memcpy(structs, found.data(), 4 * found.size());
    return structs || found.empty() ? 0 : kTooSmall;
}
int no_binary() { return kNoBinary; }

} // namespace

extern "C" {

// An NVML handle is the GPU's index plus 1, and so is its bus. Every byte of a UUID is 0xa0 plus the index.
int nvmlInitWithFlags(unsigned) { return 0; }
const char* nvmlErrorString(int) { return "described error"; }
int nvmlSystemGetDriverVersion(char* text, unsigned room) {
    snprintf(text, room, "%s", getenv("DESCRIBED_DRIVER"));
    return 0;
}
int nvmlSystemGetCudaDriverVersion(int* version) { return *version = 12040, 0; }
int nvmlDeviceGetCount_v2(unsigned* count) {
    for (*count = 0; card(*count).capability;)
        ++*count;
    return 0;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t* handle) {
    return *handle = index + 1, card(index).name == "lost" ? kLost : 0;
}
int nvmlDeviceGetHandleByPciBusId_v2(const char* address, size_t* handle) {
    return sscanf(address, "0000:%zx:00.0", handle) == 1 ? 0 : kNotFound;
}
int nvmlDeviceGetIndex(size_t handle, unsigned* index) { return *index = handle - 1, support(handle); }
int nvmlDeviceGetName(size_t handle, char* text, unsigned room) {
    snprintf(text, room, "%s", card(handle - 1).name.c_str());
    return support(handle);
}
int nvmlDeviceGetUUID(size_t handle, char* text, unsigned) {
    strcpy(text, "GPU-a?a?a?a?-a?a?-a?a?-a?a?-a?a?a?a?a?a?");
    while (char* digit = strchr(text, '?'))
        *digit = '0' + handle - 1;
    return support(handle);
}
int nvmlDeviceGetCudaComputeCapability(size_t handle, int* major, int* minor) {
    return *major = card(handle - 1).capability / 10, *minor = card(handle - 1).capability % 10, support(handle);
}
int nvmlDeviceGetMemoryInfo(size_t handle, unsigned long long* total_free_used) {
    return total_free_used[0] = total_free_used[1] = kMemory, total_free_used[2] = 0, support(handle);
}
int nvmlDeviceGetComputeMode(size_t handle, int* mode) { return *mode = 0, support(handle); }
int nvmlDeviceGetComputeRunningProcesses_v3(size_t, unsigned* count, unsigned* infos) {
    return list_users(count, infos, 6, 2);
}
int nvmlDeviceGetProcessUtilization(size_t, unsigned* samples, unsigned* count, unsigned long long) {
    int status = list_users(count, samples, 8, 4);
    return status || *count ? status : kNotFound;
}
int nvmlDeviceGetUtilizationRates(size_t, unsigned* gpu_memory) {
    return getenv("DESCRIBED_PERCENT") ? *gpu_memory = atoi(getenv("DESCRIBED_PERCENT")), 0 : kNotSupported;
}

// A CUdevice is the GPU's index.
int cuInit(unsigned) { return *getenv("DESCRIBED_OFFER") ? 0 : kNoDevice; }
int cuDeviceGetCount(int* count) { return *count = strlen(getenv("DESCRIBED_OFFER")), 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = getenv("DESCRIBED_OFFER")[ordinal] - '0', 0; }
int cuDeviceGetName(char* text, int room, int device) {
    snprintf(text, room, "%s", card(device).name.c_str());
    return 0;
}
int cuDeviceGetPCIBusId(char* text, int room, int device) {
    snprintf(text, room, "0000:%02X:00.0", device + 1);
    return 0;
}
int cuDeviceGetUuid(char* bytes, int device) { return memset(bytes, 0xa0 + device, 16), 0; }
int cuDevicePrimaryCtxRetain(size_t* context, int) { return *context = 1, getenv("DESCRIBED_PINNED") ? 0 : kNoBinary; }
int cuCtxGetCurrent(size_t* context) { return *context = 1, 0; }
int cuMemHostAlloc(size_t* address, size_t bytes, unsigned) {
    return pinned + bytes > strtoull(getenv("DESCRIBED_PINNED"), nullptr, 10) ? 2 : (pinned += *address = bytes, 0);
}
int cuMemFreeHost(size_t address) { return pinned -= address, 0; } // an allocation's address is its size
int cuDeviceTotalMem(size_t* bytes, int) { return *bytes = kMemory, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
    int capability = card(device).capability;
    if (attribute == kMajor || attribute == kMinor)
        *value = attribute == kMajor ? capability / 10 : capability % 10;
    if (attribute == kShared || attribute == kSms)
        *value = attribute == kShared ? 65536 : 20;
    return 0;
}

#ifndef BEFORE_CUDA_12
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
    static void* self = dlopen("libcuda.so.1", RTLD_NOW);
    void* own = dlsym(self, name);
    return *function = own ? own : reinterpret_cast<void*>(no_binary), 0;
}
#endif
}
