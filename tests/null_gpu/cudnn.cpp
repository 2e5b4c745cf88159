// cuDNN, with one engine for every convolution and no need of a workspace.
#include <cudnn.h>

#include "null_gpu.h"

struct cudnnContext {
    cudaStream_t stream = nullptr;
};

namespace {

// The operation's name is handed on from descriptor to descriptor, until a plan is launched under it.
struct Descriptor {
    const char* operation;
};

Descriptor& as_descriptor(const void* descriptor) { return *static_cast<Descriptor*>(const_cast<void*>(descriptor)); }

const char* operation_name(cudnnBackendDescriptorType_t type) {
    switch (type) {
        case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR: return "cudnnConvolutionForward";
        case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR: return "cudnnConvolutionBackwardData";
        case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR: return "cudnnConvolutionBackwardFilter";
        default: return nullptr;
    }
}

cudnnStatus_t no_bytes(size_t* bytes) {
    *bytes = 0;
    return CUDNN_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

// The generated stand-ins for functions that do work end here.
cudnnStatus_t null_gpu_cudnn_work(cudnnHandle_t handle, const char* name) {
    cudaError_t error = in_context([&] { return submit(handle->stream, {name}); });
    return error ? CUDNN_STATUS_EXECUTION_FAILED : CUDNN_STATUS_SUCCESS;
}

size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return CUDART_VERSION; }
void cudnnGetLastErrorString(char* message, size_t) { *message = 0; }

const char* cudnnGetErrorString(cudnnStatus_t status) {
    if (status == CUDNN_STATUS_SUCCESS) return "CUDNN_STATUS_SUCCESS";
    return status == CUDNN_STATUS_EXECUTION_FAILED ? "CUDNN_STATUS_EXECUTION_FAILED" : "CUDNN_STATUS_INTERNAL_ERROR";
}

cudnnStatus_t cudnnGetProperty(libraryPropertyType part, int* value) {
    *value = part == MAJOR_VERSION ? CUDNN_MAJOR : part == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL;
    return CUDNN_STATUS_SUCCESS;
}

// The real one allocates, so a thread's first use of cuDNN cannot be in its own capture.
cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
    if (in_context(refuse_if_unsafe)) return CUDNN_STATUS_INTERNAL_ERROR;
    *handle = new cudnnContext;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
    *stream = handle->stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t* descriptor) {
    *descriptor = static_cast<cudnnBackendDescriptor_t>(static_cast<void*>(new Descriptor{operation_name(type)}));
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
    delete &as_descriptor(descriptor);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t,
                                       cudnnBackendAttributeType_t type, int64_t elements, const void* values) {
    if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) return CUDNN_STATUS_SUCCESS;
    const char*& operation = as_descriptor(descriptor).operation;
    for (int64_t index = 0; index < elements && !operation; ++index) {
        if (void* part = static_cast<void* const*>(values)[index]) operation = as_descriptor(part).operation;
    }
    return CUDNN_STATUS_SUCCESS;
}

// Every list is empty except that of the engines, and every number is 0 except their count.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t attribute,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t* elements,
                                       void* values) {
    bool engines = attribute == CUDNN_ATTR_ENGINEHEUR_RESULTS, number = type == CUDNN_TYPE_INT64;
    if (elements) *elements = engines || number;
    if (!values || !room) return CUDNN_STATUS_SUCCESS;
    if (number) *static_cast<int64_t*>(values) = attribute == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
    if (engines) as_descriptor(*static_cast<void**>(values)) = as_descriptor(descriptor);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t) {
    const char* operation = as_descriptor(plan).operation;
    return null_gpu_cudnn_work(handle, operation ? operation : __func__);
}

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnActivationDescriptor_t, size_t* bytes) {
    return no_bytes(bytes);
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnActivationDescriptor_t, size_t* bytes) {
    return no_bytes(bytes);
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(cudnnHandle_t, cudnnBatchNormMode_t,
                                                                   cudnnBatchNormOps_t, cudnnActivationDescriptor_t,
                                                                   cudnnTensorDescriptor_t, size_t* bytes) {
    return no_bytes(bytes);
}

}  // extern "C"
