/* What a process can learn about its GPUs without a context. */
#include "simcuda.h"
#include <stdio.h>

/* The oldest compute capability that CUDA 13 runs on, whatever the card is called. */
#define MAJOR 7
#define MINOR 5

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 0;
    TRY(start_cuda());
    *count = driver.sim_device_count();
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    TRY(check_device(device));
    *properties = (struct cudaDeviceProp){
        .totalGlobalMem = driver.sim_total_bytes(device),
        .pciBusID = FIRST_BUS + driver.sim_slot(device),
        .major = MAJOR,
        .minor = MINOR,
        .warpSize = 32,
        .multiProcessorCount = 28,
        .maxBlocksPerMultiProcessor = 16,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 1024,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535},
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = 65536,
        .sharedMemPerMultiprocessor = 65536,
    };
    snprintf(properties->name, sizeof properties->name, "%s", driver.sim_name(device));
    return driver.cuDeviceGetUuid((unsigned char *)properties->uuid.bytes, device);
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int device) {
    TRY(check_device(device));
    snprintf(text, size, "0000:%02X:00.0", FIRST_BUS + driver.sim_slot(device));
    return cudaSuccess;
}

/* Any attribute not listed is 0, which for a feature means that the card lacks it. */
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    struct cudaDeviceProp properties;
    TRY(cudaGetDeviceProperties(&properties, device));
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = properties.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = properties.minor; break;
    case cudaDevAttrPciBusId: *value = properties.pciBusID; break;
    case cudaDevAttrWarpSize: *value = properties.warpSize; break;
    case cudaDevAttrMultiProcessorCount: *value = properties.multiProcessorCount; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = properties.maxThreadsPerBlock; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = properties.maxThreadsPerMultiProcessor; break;
    case cudaDevAttrMaxGridDimX: *value = properties.maxGridSize[0]; break;
    case cudaDevAttrMaxGridDimY: *value = properties.maxGridSize[1]; break;
    case cudaDevAttrMaxGridDimZ: *value = properties.maxGridSize[2]; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = properties.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = properties.sharedMemPerBlockOptin; break;
    case cudaDevAttrMemoryPoolsSupported: *value = 1; break;
    default: *value = 0;
    }
    return cudaSuccess;
}

/* The driver's attributes are numbered like the runtime's. */
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    return cudaDeviceGetAttribute(value, attribute, device);
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = 0;
    return check_device(device) ?: check_device(peer);
}
