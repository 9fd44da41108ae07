"""Metal rules that clang's C++ for OpenCL mode lets through, checked on its AST."""

import re
from typing import Any

Node = dict[str, Any]

BANNED = {
    "LambdaExpr": "lambdas need Metal 3.2 (macOS 15)",
    "GotoStmt": "Metal has no goto",
    "CompoundLiteralExpr": "(float4)(a, b, c, d) is a comma expression in Metal",
    "DecompositionDecl": "structured bindings are C++17",
}
TYPED = {
    "VarDecl",
    "ParmVarDecl",
    "FieldDecl",
    "TypedefDecl",
    "TypeAliasDecl",
    "CStyleCastExpr",
    "CXXReinterpretCastExpr",
    "CXXStaticCastExpr",
}


def _type(node: Node, desugar: bool = True) -> str:
    t = node.get("type", {})
    return (desugar and t.get("desugaredQualType")) or t.get("qualType", "")


def _problem(node: Node) -> str | None:
    kind = node.get("kind", "")
    if kind in BANNED:
        return BANNED[kind]
    # With no qualifier written, clang makes the pointee generic, or leaves a template's T bare.
    # Metal does accept `device T*& p`.
    bare = r"(?<!\*)__generic[^*&]*[*&]|^(const )?(?!auto)\w+ [*&]"
    if kind in TYPED and re.search(bare, _type(node, desugar=False)):
        return "pointer or reference type must have explicit address space qualifier"
    if kind in TYPED and "long long" in _type(node):
        return "Metal has no long long"
    if node.get("castKind") == "FloatingCast" and kind == "ImplicitCastExpr":
        source, target = _type(node["inner"][0]), _type(node)
        narrowing = "__bf16" in target or ("__bf16" in source and "half" in target)
        if narrowing and not node.get("isPartOfExplicitCast"):
            return f"no implicit conversion from {source} to {target}"
    compares = kind == "BinaryOperator" and node["opcode"] in ("<", ">", "<=", ">=", "==", "!=")
    if compares and "ext_vector_type" in _type(node):
        return "vector comparison is not emulated (true is -1 here, 1 in Metal)"
    if node.get("castKind") == "BitCast" and "*" not in _type(node) + _type(node["inner"][0]):
        return (
            "this vector cast would copy bits here but convert in Metal; write float4(v) or as_type"
        )
    if kind == "CXXRecordDecl" and node.get("bases"):
        return "Metal has no derived classes"
    return None


def violations(ast: Node) -> list[str]:
    """List 'file:line: problem' for a translation unit from -ast-dump=json."""
    found: dict[str, None] = {}
    where: Node = {"file": "", "line": 0}

    def locate(loc: Node) -> None:
        # The dump leaves out whatever is unchanged since the last location.
        for part in ("spellingLoc", "expansionLoc"):
            if part in loc:
                locate(loc[part])
        if "file" in loc or "presumedFile" in loc:
            where["file"] = loc.get("presumedFile", loc.get("file"))
        if "line" in loc or "presumedLine" in loc:
            where["line"] = loc.get("presumedLine", loc.get("line"))

    def walk(node: Node, implicit: bool) -> None:
        locate(node.get("loc", {}))
        locate(node.get("range", {}).get("begin", {}))
        implicit = implicit or node.get("isImplicit", False)
        ours = where["file"].endswith((".metal", ".h")) and "/" not in where["file"]
        if ours and not implicit and (problem := _problem(node)):
            found[f"{where['file']}:{where['line']}: {problem}"] = None
        locate(node.get("range", {}).get("end", {}))
        for child in node.get("inner", []):
            walk(child, implicit)

    walk(ast, False)
    return list(found)
