//! Generates `wgmma.cuh`. A warpgroup matmul names each of its sums, so every width needs its own wrapper.

/// The tile widths that have wrappers.
pub const WIDTHS: [u32; 9] = [8, 16, 32, 48, 64, 96, 128, 192, 256];

/// `sums (+)= a * b` for 64 rows by `width` columns, as overloads on the number of sums in a thread.
/// `wgmma_bf16` and `wgmma_fp8` take two descriptors; `wgmma_registers` takes `a` from registers.
/// `wgmma_transposed` takes it either way, and its `b` has its columns along the lines.
pub fn header() -> String {
    const BF16: &str = "k16.f32.bf16.bf16";
    let mut header = String::new();
    for width in WIDTHS {
        let n = width / 2;
        let list = |item: fn(u32) -> String| (0..n).map(item).collect::<Vec<_>>().join(", ");
        let (registers, bindings) = (list(|i| format!("%{i}")), list(|i| format!("\"+f\"(sums[{i}])")));
        let [a, b, c, d, e, f] = [0, 1, 2, 3, 4, 5].map(|i| n + i);
        let instruction = format!("wgmma.mma_async.sync.aligned.m64n{width}");
        for (name, types, transposes) in
            [("bf16", BF16, ", 0, 0"), ("transposed", BF16, ", 0, 1"), ("fp8", "k32.f32.e4m3.e4m3", "")]
        {
            header += &format!(
                r#"DEVICE void wgmma_{name}(f32 (&sums)[{n}], u64 a, u64 b, bool accumulate) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{c}, 0; {instruction}{types} {{{registers}}}, %{a}, %{b}, p, 1, 1{transposes}; }}"
        : {bindings} : "l"(a), "l"(b), "r"((u32)accumulate));
}}
"#
            );
        }
        for (name, transposes) in [("registers", 0), ("transposed", 1)] {
            header += &format!(
                r#"DEVICE void wgmma_{name}(f32 (&sums)[{n}], const u32* a, u64 b, bool accumulate = true) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{f}, 0; {instruction}{BF16} {{{registers}}}, {{%{a}, %{b}, %{c}, %{d}}}, %{e}, p, 1, 1, {transposes}; }}"
        : {bindings} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((u32)accumulate));
}}
"#
            );
        }
    }
    header
}
