/* Makes DLPack capsules for vmmpool.Buffer.
 *
 * This is C because a ctypes callback cannot be a deleter: it crashes once the interpreter has
 * ended, and loses an exception that is being raised when a capsule goes. */
#include <stdint.h>
#include <stdlib.h>

/* From Python's stable ABI. Declared here, so that the build needs no Python headers. */
typedef struct PyObject PyObject;
int Py_IsInitialized(void);
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
int PyGILState_Ensure(void);
void PyGILState_Release(int);
PyObject* PyErr_NoMemory(void);
PyObject* PyCapsule_New(void*, const char*, void (*)(PyObject*));
int PyCapsule_IsValid(PyObject*, const char*);
void* PyCapsule_GetPointer(PyObject*, const char*);

enum { DEVICE_CUDA = 2, TYPE_UNSIGNED = 1, FLAG_IS_COPIED = 2 };

/* The layouts of DLTensor, DLManagedTensor and DLManagedTensorVersioned. */
struct tensor {
  void* data;
  int32_t device_type, device, dimensions;
  uint8_t type, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t offset;
};

struct unversioned {
  struct tensor tensor;
  PyObject* owner;
  void (*deleter)(void*);
};

struct versioned {
  uint32_t major, minor;
  PyObject* owner;
  void (*deleter)(void*);
  uint64_t flags;
  struct tensor tensor;
};

struct loan {
  union {
    struct unversioned unversioned;
    struct versioned versioned;
  };
  PyObject* owner;
  int64_t size, stride;
};

static const char* const NAMES[] = {"dltensor", "dltensor_versioned"};

/* A consumer calls this on any thread, with or without the GIL. Once the interpreter is ending, the
 * block is left to go with the process. */
static void end_loan(void* pointer) {
  struct loan* loan = pointer;
  if (Py_IsInitialized()) {
    int state = PyGILState_Ensure();
    Py_DecRef(loan->owner);
    PyGILState_Release(state);
  }
  free(loan);
}

/* A consumer renames the capsule that it takes, and ends the loan itself. */
static void drop_capsule(PyObject* capsule) {
  for (int form = 0; form < 2; form++) {
    if (PyCapsule_IsValid(capsule, NAMES[form])) end_loan(PyCapsule_GetPointer(capsule, NAMES[form]));
  }
}

/* A capsule of one row of bytes, which keeps `owner` alive. The caller holds the GIL. */
PyObject* vmmpool_capsule(PyObject* owner, void* data, int64_t size, int device, int is_versioned,
                          int is_copy) {
  struct loan* loan = malloc(sizeof *loan);
  if (!loan) return PyErr_NoMemory();
  *loan = (struct loan){.owner = owner, .size = size, .stride = 1};
  struct tensor row = {data, DEVICE_CUDA, device, 1, TYPE_UNSIGNED, 8, 1, &loan->size, &loan->stride, 0};
  if (is_versioned) {
    loan->versioned = (struct versioned){1, 0, owner, end_loan, is_copy ? FLAG_IS_COPIED : 0, row};
  } else {
    loan->unversioned = (struct unversioned){row, owner, end_loan};
  }
  PyObject* capsule = PyCapsule_New(loan, NAMES[is_versioned != 0], drop_capsule);
  if (capsule) {
    Py_IncRef(owner);
  } else {
    free(loan);
  }
  return capsule;
}
