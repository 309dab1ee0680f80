"""With mmrt and Cython installed: pip install --no-build-isolation ."""

from Cython.Build import cythonize
from setuptools import Extension, setup

import mmrt

setup(name="total", ext_modules=cythonize([Extension("total", ["total.pyx"], include_dirs=[mmrt.get_include()])]))
