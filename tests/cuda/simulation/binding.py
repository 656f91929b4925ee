"""Put a `Device` in the place of CuPy's driver and runtime wrappers.

CuPy's Cython modules call each other through function pointers, which they fetch from
`__pyx_capi__` when they are imported. So those pointers are replaced first.
"""

import ctypes
import importlib
import os
import re
import sys
import traceback

_keep_alive = []

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


def bind(device, through=lambda name, address: address):
    """`through` may put another C function in front of each."""
    if "cupy" in sys.modules:
        raise RuntimeError("CuPy was imported before the simulated device was installed")
    os.environ["CUPY_COMPILE_WITH_PTX"] = "1"
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
    os.environ["CUPY_ACCELERATORS"] = ""
    for part in ("driver", "runtime"):
        module = importlib.import_module(f"cupy_backends.cuda.api.{part}")
        for name in filter(lambda name: hasattr(device, name), list(module.__pyx_capi__)):
            _replace(module, name, device, through)
    # Callbacks may be called while the interpreter is being torn down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_keep_alive))


def _c_type(declared):
    if "PyObject" in declared or "__pyx_obj" in declared:
        return ctypes.py_object
    if declared == "unsigned int":
        return ctypes.c_uint
    return ctypes.c_int if declared == "int" or "skip_dispatch" in declared else ctypes.c_ssize_t


def _replace(module, name, device, through):
    signature = _name_of(module.__pyx_capi__[name])
    result, listed = re.fullmatch(r"([^(]*)\((.*)\)", signature.decode()).groups()
    parameters = [parameter for parameter in listed.split(", ") if parameter != "void"]
    own = len([parameter for parameter in parameters if "__pyx_" not in parameter])
    method, lock, errors = getattr(device, name), device.lock, device.errors

    def call(*args, format_exc=traceback.format_exc):
        try:
            with lock:
                return method(*args[:own])
        except BaseException:  # it could not cross the C boundary
            errors.append(format_exc())
            return 0

    callback = ctypes.PYFUNCTYPE(_c_type(result.strip()), *map(_c_type, parameters))(call)
    _keep_alive.extend([callback, signature])
    module.__pyx_capi__[name] = _new_capsule(
        through(name, ctypes.cast(callback, ctypes.c_void_p)), signature, None
    )
    setattr(module, name, call)
