/*
 * tensorpier._core: libtpier for Python. What must be fast is here, and the rest is in Python.
 *
 * Another thread may release a view whenever the GIL is dropped or Python code runs, so every
 * function takes a reference of its own to a view's tensor first.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <tpier.h>

#if !defined(DLPACK_MAJOR_VERSION)
#error "The Python module needs DLPack 1.1 or later"
#endif

#define WITHOUT_GIL(status, call)                     \
    do {                                              \
        PyThreadState *thread_ = PyEval_SaveThread(); \
        (status) = (call);                            \
        PyEval_RestoreThread(thread_);                \
    } while (0)

/* For method tables, whose entries all have one type. */
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* ---- errors.c */

extern PyObject *InvalidArgument, *OutOfRange, *WrongType, *ExportError;

bool errors_load(void);

/* Whether a call failed, or a signal handler raised meanwhile. If so, an exception is set. */
bool failed(tpier_status status);

/* ---- arguments.c. Each sets an exception and returns false on failure. */

struct dims {
    int count;
    int64_t values[TPIER_MAX_DIMS];
};

bool check_rank(Py_ssize_t ndim);

bool read_integer(PyObject *object, const char *what, int64_t *value);
bool read_dims(PyObject *object, const char *what, struct dims *dims); /* a tuple, or one integer */
bool read_text(PyObject *object, const char *what, const char **text); /* lives as `object` does */

/* None leaves the output as it is. */
bool read_dtype(PyObject *object, DLDataType *dtype);
bool read_device(PyObject *object, DLDevice *device);

/* For "O&": what _streams.py has made of a user's stream, into a `void *`. */
int convert_stream(PyObject *object, void *stream);

/* ---- capture_guard.c */

extern PyType_Spec capture_guard_spec;

/* ---- connection.c */

extern PyType_Spec connection_spec;
extern PyTypeObject *connection_type;
tpier_connection *connection_of(PyObject *connection);

/* ---- channel.c */

extern PyType_Spec sending_end_spec;
extern PyType_Spec receiving_end_spec;

/* ---- copies.c */

extern PyType_Spec job_spec;
extern PyTypeObject *job_type;

struct terms {
    tpier_term scale;
    tpier_term shift;
    struct dims shapes[2];
};

/* Each is a view, (shape, bytes of float64) or None, and must outlive the release. */
bool read_terms(PyObject *scale, PyObject *shift, struct terms *terms);
void release_terms(const struct terms *terms);

/* copy(dst, src, scale=None, shift=None, stream=0) */
PyObject *copy_one(PyObject *module, PyObject *arguments);

/* copy_many(pairs, to_views, scale, shift, wait, stream): to_views(index, pair) serves all but two
 * views. */
PyObject *copy_many(PyObject *connection, PyObject *arguments);

/* ---- record.c */

/* What {name: view} and {key: value} contain. Its text lasts while the dicts are unchanged. */
struct contents {
    tpier_named_tensor *tensors;
    size_t n_tensors;
    tpier_meta *meta;
    size_t n_meta;
};

/* Both of these set an exception on failure. */
bool contents_init(struct contents *contents, PyObject *views, PyObject *entries);
tpier_record *record_of(PyObject *views, PyObject *entries);
PyObject *check_record(PyObject *module, PyObject *arguments);
void contents_deinit(struct contents *contents);

/* Gives ({name: tensor}, {key: value}, version, sequence, dropped). */
PyObject *record_unpack(PyObject *connection, const tpier_record_info *info);

/* ---- request.c */

extern PyType_Spec request_spec;
extern PyTypeObject *request_type;

/* Gives None for a record that is no request. Otherwise it takes `*record`, on success. */
PyObject *request_new(PyObject *connection, tpier_record **record);

/* ---- interruption.c */

bool is_interrupted(void *unused);
PyObject *call_cancellably(PyObject *module, PyObject *arguments);

/* Takes `value`, which may be NULL. On failure it clears `*dict`. */
void dict_add(PyObject **dict, const char *name, PyObject *value);

/* ---- view.c */

struct view {
    PyObject ob_base;
    tpier_tensor *tensor; /* NULL once released */
    PyObject *connection; /* NULL for an import */
    PyObject *loss;       /* (error type, message), for one that never arrived */
};

extern PyType_Spec view_spec;
extern PyTypeObject *view_type;
extern PyTypeObject *tensor_type; /* the subclass that users get */

/* Takes `tensor`, on failure too. */
PyObject *view_new(PyTypeObject *type, tpier_tensor *tensor, PyObject *connection);

/* lost(error type, message): a tensor that raises that error whenever it is used. */
PyObject *view_lost(PyObject *module, PyObject *arguments);

/* A new reference to its tensor; or NULL, with an exception, if it is no view or was released. */
tpier_tensor *view_tensor(PyObject *object);

/* Ends a call that made `derived` from `source`'s tensor. Releases that tensor. */
PyObject *view_derive(PyObject *source, tpier_tensor *tensor, tpier_status status,
                      tpier_tensor *derived);

/* tpier_tensor_pin() is slow once, so this does it without the GIL before an address is taken. */
bool pin(const tpier_tensor *tensor);

/* ---- indexing.c */

PyObject *view_subscript(PyObject *self, PyObject *key);

/* ---- export.c */

bool export_init(void);
PyObject *view_dlpack(PyObject *self, PyObject *const *arguments, Py_ssize_t count,
                      PyObject *names);

/* Why a consumer could crash on the tensor as it is, or NULL. */
const char *hazard_of(const tpier_tensor_info *info);

/* A stand-in for a read-only host tensor, for a consumer that may write to it anyway. */
tpier_status shield(tpier_tensor *tensor, bool may_copy, tpier_tensor **shielded, bool *copied);

/* ---- buffer.c */

const char *buffer_format(DLDataType dtype); /* NULL if there is none */
void layout_in_bytes(const tpier_tensor_info *info, Py_ssize_t *shape, Py_ssize_t *strides);
int view_get_buffer(PyObject *self, Py_buffer *buffer, int flags);
void view_release_buffer(PyObject *self, Py_buffer *buffer);

/* ---- ndarray.c */

/* Leaves all but the usual cases to the subclass's _numpy_by_buffer(). */
PyObject *view_numpy(PyObject *self, PyObject *unused);

/*
 * An array of one element, which is at `*element` and not yet set. It keeps the tensor's memory.
 * The arguments are borrowed.
 */
PyObject *ndarray_of_one(PyObject *dtype, size_t size, tpier_tensor *tensor, PyObject *connection,
                         void **element);

/* ---- kernels.c */

PyObject *view_mdspan(PyObject *self, PyObject *const *arguments, Py_ssize_t count,
                      PyObject *names);
PyObject *view_ipc_handle(PyObject *self, PyObject *unused);

/* ---- import.c */

PyObject *from_capsule(PyObject *module, PyObject *capsule);
PyObject *from_buffer(PyObject *module, PyObject *arguments);
PyObject *from_address(PyObject *module, PyObject *arguments);

/* ---- reports.c: methods of a connection */

PyObject *list_clients(PyObject *self, PyObject *unused);
PyObject *list_holders(PyObject *self, PyObject *name);
PyObject *list_channels(PyObject *self, PyObject *name);
