/*
 * libcudamath.so: cuBLAS, cuBLASLt and cuDNN's legacy convolutions, computing nothing.
 *
 * The real libraries reach the driver through private interfaces, so this one is preloaded over
 * them. What matters to an allocator is kept: the workspaces that callers are told to bring.
 */
#include <stddef.h>

static char object;

#define NOTHING(name) \
    int name(void) { return 0; }
#define CREATE(name)          \
    int name(void **handle) { \
        *handle = &object;    \
        return 0;             \
    }
#define GET_ZERO(name)                   \
    int name(void *handle, int *value) { \
        *value = 0;                      \
        return 0;                        \
    }

CREATE(cublasCreate_v2) NOTHING(cublasDestroy_v2) NOTHING(cublasSetStream_v2) NOTHING(cublasSetWorkspace_v2)
GET_ZERO(cublasGetMathMode) NOTHING(cublasSetMathMode)
GET_ZERO(cublasGetPointerMode_v2) NOTHING(cublasSetPointerMode_v2)
NOTHING(cublasSgemm_v2) NOTHING(cublasDgemm_v2) NOTHING(cublasSgemmEx) NOTHING(cublasGemmEx)
NOTHING(cublasSgemmStridedBatched) NOTHING(cublasDgemmStridedBatched) NOTHING(cublasGemmStridedBatchedEx)
NOTHING(cublasSgemv_v2) NOTHING(cublasDgemv_v2) NOTHING(cublasSdot_v2) NOTHING(cublasDdot_v2) NOTHING(cublasDotEx)

CREATE(cublasLtCreate) NOTHING(cublasLtDestroy) NOTHING(cublasLtMatmul)
CREATE(cublasLtMatmulDescCreate) NOTHING(cublasLtMatmulDescDestroy) NOTHING(cublasLtMatmulDescSetAttribute)
CREATE(cublasLtMatrixLayoutCreate) NOTHING(cublasLtMatrixLayoutDestroy) NOTHING(cublasLtMatrixLayoutSetAttribute)
CREATE(cublasLtMatmulPreferenceCreate) NOTHING(cublasLtMatmulPreferenceDestroy)
NOTHING(cublasLtMatmulPreferenceSetAttribute)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}

CREATE(cudnnCreate) NOTHING(cudnnDestroy) NOTHING(cudnnSetStream)
CREATE(cudnnCreateTensorDescriptor) NOTHING(cudnnDestroyTensorDescriptor) NOTHING(cudnnSetTensorNdDescriptor)
CREATE(cudnnCreateFilterDescriptor) NOTHING(cudnnDestroyFilterDescriptor) NOTHING(cudnnSetFilterNdDescriptor)
CREATE(cudnnCreateConvolutionDescriptor) NOTHING(cudnnDestroyConvolutionDescriptor)
NOTHING(cudnnSetConvolutionNdDescriptor) NOTHING(cudnnSetConvolutionGroupCount) NOTHING(cudnnSetConvolutionMathType)
NOTHING(cudnnConvolutionForward) NOTHING(cudnnConvolutionBackwardData) NOTHING(cudnnConvolutionBackwardFilter)

/* The layout of cuDNN's three cudnnConvolution*AlgoPerf_t. */
typedef struct {
    int algorithm, status;
    float time;
    size_t workspace;
    int deterministic, math_type, reserved[3];
} Performance;

enum { DETERMINISTIC = 1, FMA_MATH = 3 };

/* Algorithm n needs n times this, and is the faster for it. */
#define WORKSPACE_STEP ((size_t)32 << 20)

static int rank(int algorithms, size_t room, int *found, Performance *results) {
    *found = 0;
    for (int algorithm = algorithms - 1; algorithm >= 0; algorithm--) {
        size_t workspace = algorithm * WORKSPACE_STEP;
        if (workspace <= room) {
            results[*found] = (Performance){algorithm, 0, 1.0f + *found, workspace, DETERMINISTIC, FMA_MATH, {0}};
            ++*found;
        }
    }
    return 0;
}

#define CONVOLUTION(pass)                                                                                  \
    int cudnnGetConvolution##pass##WorkspaceSize(void *handle, void *a, void *b, void *c, void *d,         \
                                                 int algorithm, size_t *size) {                            \
        *size = algorithm * WORKSPACE_STEP;                                                                \
        return 0;                                                                                          \
    }                                                                                                      \
    int cudnnGetConvolution##pass##Algorithm_v7(void *handle, void *a, void *b, void *c, void *d,          \
                                                int wanted, int *found, Performance *results) {            \
        return rank(wanted, WORKSPACE_STEP, found, results);                                               \
    }                                                                                                      \
    int cudnnFindConvolution##pass##AlgorithmEx(void *handle, void *a, void *a_data, void *b, void *b_data, \
                                                void *c, void *d, void *d_data, int wanted, int *found,    \
                                                Performance *results, void *workspace, size_t room) {      \
        return rank(wanted, room, found, results);                                                         \
    }

CONVOLUTION(Forward) CONVOLUTION(BackwardData) CONVOLUTION(BackwardFilter)
