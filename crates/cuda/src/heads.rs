//! The launches of attention that decoders and encoders share.

use tokmill_program::Attention;
use tokmill_runtime::Precision;

use crate::abi::{AttentionArgs, BARRIER_BYTES, NO_WINDOW, RotateArgs};
use crate::launch::{Launch, Target, Variant};
use crate::matrices::Norm;
use crate::memory::Ptr;
use crate::scratch::{attention_constants, padded_head};

/// As the kernels take it: a key is seen if it is fewer than this many positions before the query.
pub fn window(shape: &Attention) -> u32 {
    shape.window.unwrap_or(usize::MAX).min(NO_WINDOW as usize) as u32
}

/// The part of `rotate`'s arguments that a layer decides. `starts` has the first channel of the queries, keys and values.
pub fn projected(shape: &Attention, starts: [usize; 3], norms: Option<[Norm; 2]>) -> RotateArgs {
    let [q_norm, k_norm] = norms.unwrap_or([Norm { gain: Ptr::default(), eps: 0.0 }; 2]);
    RotateArgs {
        heads: shape.heads as u32,
        width: shape.head_dim as u32,
        first_key_channel: starts[1] as u32,
        first_value_channel: starts[2] as u32,
        q_gain: q_norm.gain,
        k_gain: k_norm.gain,
        eps: q_norm.eps,
        ..RotateArgs::default()
    }
}

pub fn rotate(shape: &Attention, kv: Precision, tokens: usize, args: RotateArgs) -> Launch {
    let threads = tokens * (args.heads + args.kv.heads) as usize * padded_head(shape) / 8;
    // A test in the kernel would make its loads of the turns wait for the others.
    let constants = attention_constants(shape, kv).into_iter().chain((args.turns.0 == 0).then_some(("NO_ROPE", 1)));
    Launch::new(Variant::with("heads.cu", constants.collect()), "rotate", threads.div_ceil(256), 256, args)
}

/// It fills in the scale and the window.
pub fn attention(shape: &Attention, kv: Precision, target: Target, args: AttentionArgs) -> Launch {
    let args = AttentionArgs { scale_log2: shape.scale * std::f32::consts::LOG2_E, window: window(shape), ..args };
    let tile_bytes = 128 * padded_head(shape) as u32 * 2;
    let (file, threads, shared_bytes) = if target.hopper {
        // The queries, 128 KiB of keys and values, and the total over spans in f32.
        ("attention_hopper.cu", 384, BARRIER_BYTES + tile_bytes + (128 << 10) + 2 * tile_bytes)
    } else {
        ("attention_plain.cu", 256, 2 * tile_bytes)
    };
    let variant = Variant::with(file, attention_constants(shape, kv));
    Launch { shared_bytes, ..Launch::new(variant, "attention", target.multiprocessors as usize, threads, args) }
}
