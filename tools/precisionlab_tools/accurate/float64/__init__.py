"""The float64 half of `accurate_matmul`: float64 accuracy from int8 tensor cores, by the Chinese remainder theorem.

The method is Ozaki, Uchino and Imamura's "Ozaki scheme II" (arXiv 2504.08009). Each row of A and column of B is scaled
by a power of two and rounded to integers. Their product is computed exactly modulo several small numbers, the *moduli*,
with one int8 matmul for each, and is rebuilt from those *residues*. B is handled as its transpose throughout, so "row"
serves for both operands.

Read moduli.py and then reference.py, which is the whole method in NumPy. matmul.py is the entry point. It asks
choice.py how many moduli would still beat the library's float64, and overlap.py how many the data needs.

On a GPU, kernel_path.py gives the same bits as reference.py, in pieces that panels.py fits into memory:

1. norms.py bounds the length of each row, from which its scale follows.
2. residues.py scales the operands, rounds them, and stores their residues as int8.
3. product.py, or product_hopper.cu on Hopper, multiplies the residues.
4. rebuild.py turns the residues of the product into float64 numbers.

arithmetic.py holds what these kernels share, such as the layout of residues in memory, and totals.py is a kernel for
overlap.py. docs/float64.md states the error bounds.
"""

from pathlib import Path

FOLDER = Path(__file__).parent  # holds the kernels' source, for the compiler and for notebooks that list it
