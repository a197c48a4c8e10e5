"""Sorting operators and kernels into a few categories, by their names."""

import functools
import re

from llmprof_magic.collect.kineto.events import Launched
from llmprof_magic.data.traces import Category, Operator

_POINTWISE = (
    "abs|add|bitwise_\\w+|clamp\\w*|cos|div|dropout|eq|erf|exp|fill|ge|gelu|gt|le|log|logical_\\w+|lt"
    "|masked_fill|maximum|minimum|mul|ne|neg|pow|reciprocal|relu|rsqrt|rsub|sigmoid|silu|sin"
    "|softplus|sqrt|sub|tanh|tri[lu]|where|zero|__i?(and|or|xor)__"
)
# The first pattern that matches decides.
_PATTERNS: dict[Category, str] = {
    "communication": r"[nrx]ccl|gloo|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all"
    r"|cross_device_reduce",
    "copy": r"memcpy|memset|_and_cache|append\w*kvcache|copy|repack|index_?select"
    r"|index_elementwise|gather_(elem|kernel)"
    r"|::(to|cat|clone|contiguous|stack|repeat\w*|index\w*|gather|scatter_?|embedding|pad)$",
    "attention": r"attention|attn|flash|fmha|sdpa|(prefill|decode)with\w*kvcache|mergestates",
    "matmul": r"gemm|gemv|matmul|mul_mat|nvjet|fprop|xmma|cijk_|marlin|splitk|fused_moe_kernel"
    r"|(?<!bi)(?<!tri)linear|convolution|::conv\w*\dd$|::(add|badd)?b?m[mv]$|_mm$|::einsum$",
    "norm": r"(?<!re)norm(?!al_?\b|al_)|prenorm|rowwisemoments",
    "elementwise": r"elementwise|triton_poi|act_and_mul|silu|gelu|swiglu|quant(?!ile)"
    rf"|rotary|(?<![a-z])rope|applyrope|::({_POINTWISE})_?$",
}
# These words tell which library or instruction a kernel uses, and not what it computes. They are
# found where no namespace sets them apart, as in the name of a generated kernel.
_INCIDENTAL = re.compile(
    r"flashinfer|fbgemm|deep_gemm|(?<=cute::)\w+"
    r"|Copy_?(Atom|Traits)|(AutoVectorizing|Default|Tiled|Universal)Copy"
)
_NAMESPACE = re.compile(r"\b(\w+)::")
_INNERMOST_ARGUMENTS = re.compile(r"<[^<>]*>|\([^()]*\)")
# Such a kernel only runs the function that its template arguments name.
_WRAPPER = re.compile(r"(\b|device_|reduce_|apply_)kernel\d*$|kentry$|elementwise", re.I)
# Everything in one of these namespaces does one kind of work.
_NAMESPACES: dict[str, Category] = {
    **dict.fromkeys(("gemm", "marlin"), "matmul"),
    **dict.fromkeys(("flash", "flash_attn_3", "flash_attn_3_cuda", "attention"), "attention"),
    **dict.fromkeys(("_vllm_fa2_C", "_vllm_fa3_C", "flash_mla"), "attention"),
    **dict.fromkeys(("norm", "layer_norm"), "norm"),
    **dict.fromkeys(("nccl", "deep_ep"), "communication"),
}
_MANGLED_PART = re.compile(r"L?(\d+)")
_LONGEST_NAME = 4000  # The rest of a name is not searched.
_LONGEST_KEPT_NAME = 200

# Inductor names a kernel after its kind, and after every operator that any part of it came from.
# The kinds are pointwise, reduction, persistent reduction, split scan, template and foreach.
_FUSED = re.compile(r"(?:triton_(poi|red|per|spl|tem|for)|cpp)_fused_(\w*)")
_PRODUCTS = {"mm", "bmm", "convolution"}
_PRODUCTS_WITH_BIAS = {"addmm", "baddbmm"}
_REDUCING = {"softmax", "sum", "mean", "amax", "argmax", "cumsum"}
_ATTENTION = {"scaled", "dot", "product", "flash", "efficient", "cudnn", "flex", "attention"}
# The words in the names of the operators that only move, convert or view data.
_MOVING = {
    *("to", "copy", "clone", "contiguous", "convert", "element", "type", "lift", "fresh"),
    *("cat", "stack", "repeat", "interleave", "constant", "pad", "nd"),
    *("embedding", "index", "put", "select", "gather", "scatter"),
    *("view", "unsafe", "reshape", "expand", "squeeze", "unsqueeze", "alias", "as", "strided"),
    *("t", "transpose", "permute", "slice", "split", "with", "sizes", "unbind"),
}


@functools.lru_cache(maxsize=4096)
def _category(name: str) -> Category:
    if fused := _FUSED.search(name):
        return _fused_category(fused[1] or "cpp", set(re.findall(r"[a-z][a-z\d]*", fused[2])))
    name = _demangled(name[:_LONGEST_NAME]).replace("(anonymous namespace)::", "")
    name = _INCIDENTAL.sub("", name)
    path, removed = name, 1
    while removed:
        path, removed = _INNERMOST_ARGUMENTS.subn("", path)
    namespaces = _NAMESPACE.findall(path)
    if any("c10d" in each for each in namespaces):  # Its `gather` and `scatter` are not copies.
        return "communication"
    # A function's own name says what it does. Its library and its arguments' types do not.
    words = _NAMESPACE.sub("::", name if _WRAPPER.search(path) else path)
    by_name = (c for c, pattern in _PATTERNS.items() if re.search(pattern, words, re.I))
    by_namespace = (_NAMESPACES[each] for each in namespaces if each in _NAMESPACES)
    return next(by_name, None) or next(by_namespace, "other")


def _demangled(name: str) -> str:
    """Spell out the namespaces of a name that torch left mangled. Its arguments stay mangled."""
    parts, place = [], len("_ZN")
    while name.startswith("_ZN") and (length := _MANGLED_PART.match(name, place)):
        place = length.end() + int(length[1])
        parts.append(name[length.end() : place])
    return f"{'::'.join(parts)}<{name[place:]}>" if parts else name


def _fused_category(kind: str, words: set[str]) -> Category:
    """Return the category of the main work of a kernel that Inductor has generated.

    Only a template computes attention or a whole matrix product. Another kernel may have one in
    its name because it prepares that operator's input, or adds its bias.
    """
    if kind == "tem":
        is_product = "flex" not in words and words & (_PRODUCTS | _PRODUCTS_WITH_BIAS)
        return "matmul" if is_product else "attention" if "attention" in words else "other"
    is_norm = "norm" in words or {"mean", "rsqrt"} <= words
    # The product of a matrix and a single row can be compiled into a reduction.
    may_be_product = kind in ("red", "per") and bool(words & _PRODUCTS) and "softmax" not in words
    if is_norm:  # A long reduction with both names may spend its time on either.
        return "other" if may_be_product and kind == "red" else "norm"
    if may_be_product:
        return "matmul"
    if kind in ("red", "per", "spl") or "softmax" in words or (kind == "cpp" and words & _REDUCING):
        return "other"
    if "attention" in words and words <= _ATTENTION:
        return "attention"
    return "copy" if words and words - _ATTENTION - _PRODUCTS <= _MOVING else "elementwise"


def operator_of(name: str, kernel: str = "", module_kind: str = "") -> Operator:
    """Describe an operator. Inside a norm module it counts as a norm, whatever its name."""
    category = _category(name)
    if category == "other" or _category(kernel) == "communication":
        category = _category(kernel)
    return Operator(name, "norm" if module_kind.endswith("Norm") else category, kernel)


def operator_on_gpu(work: Launched, module_kind: str = "") -> Operator:
    """Describe a kernel by its operator. In a CUDA graph it has none, so use its own name."""
    kernel = work.event.name
    known = operator_of((work.operator or work.event).name, kernel, module_kind)
    return known._replace(name=known.name[:_LONGEST_KEPT_NAME], kernel=kernel[:_LONGEST_KEPT_NAME])
