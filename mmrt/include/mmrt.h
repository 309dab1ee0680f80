/* mmrt's C API: open a model and hold a tensor's bytes from a C, C++ or Cython extension.
 *
 * Add mmrt.get_include() to the include path. There is nothing to link or initialise.
 *
 * Lifetimes
 *   - An mmrt_tensor holds its own reference. Its pointers stay valid, and its bytes unchanged, until
 *     mmrt_release, even if the package was closed long before. The bytes are read-only.
 *   - Any thread may read them, with or without the GIL.
 *   - Any thread may call these functions, with or without the GIL, while the interpreter is running. They take
 *     the GIL themselves. They do not support subinterpreters.
 *
 * Errors
 *   A call that fails returns NULL or -1. It leaves one of mmrt.errors set if the calling thread is known to
 *   Python, as it is inside any function of an extension.
 */
#ifndef MMRT_H
#define MMRT_H

#include <Python.h>
#include <stdint.h>
#include <string.h>

#define MMRT_MAX_RANK 32

typedef struct mmrt_package mmrt_package;

typedef struct {
    const void *data; /* row-major, aligned for its dtype; in a .mmrt file, to 64 bytes */
    size_t nbytes;
    char dtype[32]; /* NumPy's name for it, such as "float32" or "bfloat16" */
    int rank;
    int64_t shape[MMRT_MAX_RANK];
    PyObject *owner; /* private */
} mmrt_tensor;

/* Open anything that mmrt.open takes by path. */
static inline mmrt_package *mmrt_open(const char *path) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *module = PyImport_ImportModule("mmrt");
    PyObject *package = module ? PyObject_CallMethod(module, "open", "(N)", PyUnicode_DecodeFSDefault(path)) : NULL;
    Py_XDECREF(module);
    PyGILState_Release(gil);
    return (mmrt_package *)package;
}

/* Let go of a package from mmrt_open. NULL is ignored. */
static inline void mmrt_close(mmrt_package *package) {
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_XDECREF((PyObject *)package);
    PyGILState_Release(gil);
}

/* Use an mmrt.Package that Python passed in. The result is borrowed: do not close it. */
static inline mmrt_package *mmrt_from_object(PyObject *package) { return (mmrt_package *)package; }

/* Fill `tensor` with the one called `name`, in UTF-8, and return 0. After a failure there is nothing to release. */
static inline int mmrt_get(mmrt_package *package, const char *name, mmrt_tensor *tensor) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *owner = PyMapping_GetItemString((PyObject *)package, name), *shape;
    PyObject *layout = owner ? PyObject_CallMethod(owner, "_c_layout", NULL) : NULL;
    unsigned long long address, nbytes;
    const char *dtype;
    memset(tensor, 0, sizeof *tensor);
    if (layout && PyArg_ParseTuple(layout, "KKsO!", &address, &nbytes, &dtype, &PyTuple_Type, &shape)) {
        tensor->data = (const void *)(uintptr_t)address;
        tensor->nbytes = (size_t)nbytes;
        strncpy(tensor->dtype, dtype, sizeof tensor->dtype - 1);
        for (; tensor->rank < PyTuple_Size(shape) && tensor->rank < MMRT_MAX_RANK; tensor->rank++)
            tensor->shape[tensor->rank] = PyLong_AsLongLong(PyTuple_GetItem(shape, tensor->rank));
        tensor->owner = owner;
    } else {
        Py_XDECREF(owner);
    }
    Py_XDECREF(layout);
    PyGILState_Release(gil);
    return tensor->owner ? 0 : -1;
}

/* End a tensor's lifetime. Releasing it again does nothing. */
static inline void mmrt_release(mmrt_tensor *tensor) {
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_XDECREF(tensor->owner);
    memset(tensor, 0, sizeof *tensor);
    PyGILState_Release(gil);
}

#endif
