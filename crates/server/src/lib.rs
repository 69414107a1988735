//! The HTTP dialects: wire types in, validated request out.
