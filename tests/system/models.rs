//! `gemmc tune --model`: a model's shapes are its real ones, or the model is refused.

use crate::program::Folder;
use gemmc_checkpoint::{Metadata, StoredKind, Value, gguf};
use serde_json::json;

const SOURCE: &str = "
kernel k<W>(x: f32[M, K], const w: W[N, K]) -> f32[M, N] { dot(x, w) }
schedule k { only { tile = [16, 16, 32]; unit = fma; } }
";

/// Checks the whole list at M = 1. Each line is a name, its other sizes and any formats.
#[track_caller]
fn require_list(folder: &Folder, model: &str, wanted: &str) {
    let printed =
        folder.gemmc(&format!("tune k.gemm --list --dims M=1 --model {model}")).succeeds();
    let [found, wanted] =
        [&printed.stdout.replace("M=1,", ""), &wanted.replace(';', "\n")].map(|text| {
            let mut lines = Vec::from_iter(
                text.lines().map(|it| Vec::from_iter(it.split_whitespace()).join(" ")),
            );
            lines.retain(|line| !line.is_empty());
            lines.sort();
            lines
        });
    assert_eq!(found, wanted, "{}", printed.stderr);
}

fn with_config(config: &str) -> Folder {
    let folder = Folder::with(SOURCE);
    folder.write("config.json", config);
    folder
}

#[test]
fn a_config_of_a_known_family_gives_every_layer() {
    for (config, wanted) in [
        (
            r#"{"d_model": 6144, "n_heads": 48, "attn_config": {"kv_n_heads": 8}, "vocab_size": 100352,
            "ffn_config": {"ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4}}"#,
            "qkv N=8192,K=6144; attention_output N=6144,K=6144; router N=16,K=6144
            experts_up E=16,S=4,N=10752,K=6144; experts_down E=16,S=4,N=6144,K=10752; logits N=100352,K=6144",
        ),
        (
            r#"{"model_type": "gemma3", "text_config": {"hidden_size": 3840, "intermediate_size": 15360,
            "model_type": "gemma3_text", "num_attention_heads": 16, "num_key_value_heads": 8,
            "num_hidden_layers": 48, "sliding_window": 1024, "rope_scaling": {"factor": Infinity}}}"#,
            "qkv N=8192,K=3840; attention_output N=3840,K=4096; ffn_up N=15360,K=3840
            ffn_down N=3840,K=15360; logits N=262208,K=3840",
        ),
        (
            r#"{"model_type": "llama4", "text_config": {"hidden_size": 5120, "intermediate_size": 8192,
            "intermediate_size_mlp": 16384, "head_dim": 128, "num_attention_heads": 40,
            "num_key_value_heads": 8, "num_local_experts": 128, "num_experts_per_tok": 1,
            "interleave_moe_layer_step": 2, "vocab_size": 202048}}"#,
            "qkv N=7168,K=5120; attention_output N=5120,K=5120; ffn_up N=16384,K=5120
            ffn_down N=5120,K=16384; shared_up N=8192,K=5120; shared_down N=5120,K=8192
            router N=128,K=5120; experts_up E=128,S=1,N=8192,K=5120
            experts_down E=128,S=1,N=5120,K=8192; logits N=202048,K=5120",
        ),
        (
            r#"{"model_type": "glm4_moe", "hidden_size": 5120, "head_dim": 128, "num_attention_heads": 96,
            "num_key_value_heads": 8, "intermediate_size": 12288, "moe_intermediate_size": 1536,
            "n_routed_experts": 160, "n_shared_experts": 1, "num_experts_per_tok": 8,
            "first_k_dense_replace": 3, "vocab_size": 151552}"#,
            "qkv N=14336,K=5120; attention_output N=5120,K=12288; ffn_up N=12288,K=5120
            ffn_down N=5120,K=12288; shared_up N=1536,K=5120; shared_down N=5120,K=1536
            router N=160,K=5120; experts_up E=160,S=8,N=1536,K=5120
            experts_down E=160,S=8,N=5120,K=1536; logits N=151552,K=5120",
        ),
        (
            r#"{"model_type": "qwen", "hidden_size": 4096, "intermediate_size": 22016, "kv_channels": 128,
            "num_attention_heads": 32, "vocab_size": 151936}"#,
            "qkv N=12288,K=4096; attention_output N=4096,K=4096; ffn_up N=11008,K=4096
            ffn_down N=4096,K=11008; logits N=151936,K=4096",
        ),
    ] {
        require_list(&with_config(config), "config.json", wanted);
    }
}

#[test]
fn any_other_config_is_refused_with_what_to_pass_instead() {
    let sizes = r#""hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32,
        "num_key_value_heads": 8, "vocab_size": 128256"#;
    let types = ["qwen3_next", "deepseek_v3", "deepseek_v4", "lfm2", "nemotron_h"];
    let typed = types.map(|name| (format!(r#""model_type": "{name}""#), name));
    let untyped = (r#""time_step_limit": [0.0, Infinity]"#.into(), "`time_step_limit`");
    for (more, cause) in typed.into_iter().chain([untyped]) {
        let outcome =
            with_config(&format!("{{{sizes}, {more}}}")).gemmc("tune k.gemm --list --model .");
        outcome.says(cause).refuses("give --model the checkpoint itself");
    }
}

/// Each tensor is a name, a type and a shape, as in `a.weight F16 4x8`. Only headers are written.
fn write_headers(folder: &Folder, shards: &[&str]) {
    for (number, tensors) in (1..).zip(shards) {
        let (mut header, mut end) = (serde_json::Map::new(), 0);
        for tensor in tensors.split([';', '\n']) {
            let [name, ty, shape] = Vec::from_iter(tensor.split_whitespace())[..] else {
                panic!("{tensor}")
            };
            let shape = Vec::from_iter(shape.split('x').map(|size| size.parse::<u64>().unwrap()));
            let width = [("32", 4), ("16", 2)]
                .into_iter()
                .find(|it| ty.ends_with(it.0))
                .map_or(1, |it| it.1);
            let offsets = [end, end + width * shape.iter().product::<u64>()];
            header
                .insert(name.into(), json!({"dtype": ty, "shape": shape, "data_offsets": offsets}));
            end = offsets[1];
        }
        let text = serde_json::to_vec(&header).unwrap();
        let name = format!("model-{number:05}-of-{:05}.safetensors", shards.len());
        folder.write(&name, [&(text.len() as u64).to_le_bytes()[..], &text].concat());
    }
}

#[test]
fn headers_give_the_shapes_whatever_the_config_calls_them() {
    let embedding = "model.embed_tokens.weight BF16 1000x128; model.norm.weight BF16 128";
    for (config, tensors, wanted) in [
        (
            r#"{"model_type": "qwen3_next", "num_experts_per_tok": 2}"#,
            "l.0.linear_attn.in_proj_qkvz.weight BF16 768x128; l.0.linear_attn.conv1d.weight BF16 512x1x4
            l.3.self_attn.q_proj.weight BF16 512x128; lm_head.weight BF16 1024x128
            l.0.mlp.experts.0.up_proj.weight BF16 32x128; l.0.mlp.experts.1.up_proj.weight BF16 32x128
            l.0.mlp.experts.2.up_proj.weight BF16 32x128; visual.blocks.0.attn.qkv.weight BF16 96x32",
            "linear_attn.in_proj_qkvz N=768,K=128 bf16; self_attn.q_proj N=512,K=128 bf16
            mlp.experts.up_proj E=3,S=2,N=32,K=128 bf16; lm_head N=1024,K=128 bf16",
        ),
        (
            r#"{"model_type": "lfm2"}"#,
            "l.0.conv.in_proj.weight F16 384x128; l.0.conv.conv.weight F16 128x1x3",
            "conv.in_proj N=384,K=128 f16; model.embed_tokens N=1000,K=128 bf16",
        ),
        (
            r#"{"model_type": "deepseek_v4", "num_experts_per_tok": 1, "o_groups": 4}"#,
            "l.0.attn.wo_a.weight BF16 256x96; head.weight BF16 1000x128
            l.0.ffn.experts.0.w1.weight I8 48x64; l.0.ffn.experts.0.w1.scale F8_E8M0 48x4",
            "attn.wo_a B=4,N=64,K=96 bf16; ffn.experts.w1 E=1,S=1,N=48,K=128; head N=1000,K=128 bf16",
        ),
        (
            r#"{"text_config": {"num_experts_per_tok": 1}, "ffn_config": {}}"#,
            "l.0.ff.experts.gate_up_proj BF16 4x128x512; l.0.ff.experts.down_proj BF16 4x256x128
            l.1.mlp.experts.up_blocks U8 4x64x4x16; l.1.mlp.experts.up_scales U8 4x64x4",
            "ff.experts.gate_up_proj E=4,S=1,N=512,K=128 bf16; ff.experts.down_proj E=4,S=1,N=128,K=256 bf16
            mlp.experts.up E=4,S=1,N=64,K=128 mxfp4_planar; model.embed_tokens N=1000,K=128 bf16",
        ),
        (
            r#"{"ffn_config": {"moe_num_experts": 4, "moe_top_k": 2}}"#,
            "b.0.ffn.experts.mlp.w2 BF16 768x128; b.0.norm_attn_norm.attn.Wqkv.weight BF16 192x128",
            "ffn.experts.mlp.w2 E=4,S=2,N=128,K=192 bf16; norm_attn_norm.attn.Wqkv N=192,K=128 bf16
            model.embed_tokens N=1000,K=128 bf16",
        ),
        (
            r#"{"model_type": "gpt2"}"#,
            "h.0.attn.c_attn.weight F32 128x384; h.0.mlp.c_proj.weight F32 512x128
            h.0.attn.bias F32 1x1x8x8; wpe.weight F32 8x128",
            "attn.c_attn N=384,K=128 f32; mlp.c_proj N=128,K=512 f32; model.embed_tokens N=1000,K=128 bf16",
        ),
        (
            r#"{"quantization": {"group_size": 32, "bits": 8}}"#,
            "l.0.a.qweight I32 32x64; l.0.a.qzeros I32 2x8; l.0.a.scales F16 2x64; l.0.a.g_idx I32 256
            l.0.b.qweight I32 256x8; l.0.b.qzeros I32 4x8; l.0.b.scales F16 4x64
            l.0.c.qweight I32 64x64; l.0.c.qzeros I32 2x16; l.0.c.scales F16 2x64
            l.0.d.weight U32 64x64; l.0.d.scales BF16 64x8; l.0.d.biases BF16 64x8",
            "a N=64,K=256 gptq or gptq_v2; b N=64,K=256 awq<64>; c N=64,K=256
            d N=64,K=256 mlx<u8, 32, bf16>; model.embed_tokens N=1000,K=128 bf16",
        ),
    ] {
        let folder = with_config(config);
        write_headers(&folder, &[embedding, tensors]);
        for model in [".", "config.json", "model-00002-of-00002.safetensors"] {
            require_list(&folder, model, wanted);
        }
    }
}

#[test]
fn headers_that_do_not_settle_a_shape_are_refused() {
    for (tensors, cause) in [
        (
            "l.0.d.weight U32 64x64; l.0.d.scales F16 64x8; l.0.d.biases F16 64x8",
            "`l.0.d` has before",
        ),
        ("l.0.experts.0.w1.weight F16 8x8", "how many experts a token takes"),
        ("l.0.q_proj.B I32 16x128", "`l.0.q_proj.B`"),
    ] {
        let folder = Folder::with(SOURCE);
        write_headers(&folder, &[tensors]);
        folder.gemmc("tune k.gemm --list --model .").refuses(cause);
    }
}

/// Writes `whole.gguf`, and the same model in three shards.
fn with_gguf() -> Folder {
    let tensors: [(&str, &[u64]); 10] = [
        ("token_embd.weight", &[48, 32]),
        ("blk.0.attn_k.weight", &[8, 32]),
        ("blk.0.attn_k_b.weight", &[4, 16, 64]),
        ("blk.0.attn_output.weight", &[32, 128]),
        ("blk.0.ffn_up_exps.weight", &[4, 16, 32]),
        ("blk.0.ssm_norm.weight", &[2, 32]),
        ("blk.1.shortconv.conv.weight", &[32, 32]),
        ("blk.1.shortconv.out_proj.weight", &[32, 64]),
        ("blk.1.attn_k.weight", &[8, 32]),
        ("output.weight", &[40, 32]),
    ];
    let (folder, bytes) = (Folder::with(SOURCE), [0; 1 << 13]);
    let tensors = tensors.map(|(name, shape)| {
        (
            name,
            StoredKind::Blocks("q8_0"),
            shape,
            &bytes[..shape.iter().product::<u64>() as usize / 32 * 34],
        )
    });
    let write = |name: &str, pairs: &[(&str, u16)], tensors| {
        let metadata =
            Metadata(pairs.iter().map(|&(key, it)| (key.into(), Value::U16(it))).collect());
        gguf::write(&mut std::fs::File::create(folder.path(name)).unwrap(), &metadata, tensors)
            .unwrap();
    };
    let pairs = [("m.expert_used_count", 2), ("m.attention.head_count_kv", 2), ("split.count", 3)];
    write("whole.gguf", &pairs[..2], &tensors[..]);
    for (number, own) in (1..).zip(tensors.chunks(4)) {
        write(
            &format!("s-0000{number}-of-00003.gguf"),
            &pairs[if number == 1 { 0 } else { 2 }..],
            own,
        );
    }
    folder
}

#[test]
fn any_shard_of_a_gguf_file_gives_every_product_of_the_model() {
    let folder = with_gguf();
    let whole = "attn_k N=8,K=32 q8_0; attn_k_b B=4,N=16,K=64 q8_0; attn_output N=32,K=128 q8_0
        ffn_up_exps E=4,S=2,N=16,K=32 q8_0; shortconv.out_proj N=32,K=64 q8_0; output N=40,K=32 q8_0";
    for model in ["whole.gguf", "s-00001-of-00003.gguf", "s-00002-of-00003.gguf"] {
        require_list(&folder, model, whole);
    }
    let quarter = "attn_k N=4,K=32 q8_0; attn_k_b N=16,K=64 q8_0; attn_output N=32,K=32 q8_0
        ffn_up_exps E=4,S=2,N=4,K=32 q8_0; shortconv.out_proj N=32,K=16 q8_0; output N=10,K=32 q8_0";
    require_list(&folder, "whole.gguf --tp 4", quarter);
    std::fs::remove_file(folder.path("s-00003-of-00003.gguf")).unwrap();
    folder
        .gemmc("tune k.gemm --list --model s-00001-of-00003.gguf")
        .refuses("s-00003-of-00003.gguf is missing");
}

#[test]
fn a_bare_parameter_takes_the_model_s_formats() {
    let folder = with_gguf();
    let tune = "tune k.gemm --device sim:sm_75 --dims M=1 --budget 0.001 --json --model";
    for kernel in ["", "--kernel k"] {
        assert_eq!(
            folder.gemmc(&format!("{tune} whole.gguf {kernel}")).json()[0]["kernel"],
            "k<q8_0>"
        );
    }
    folder.write("config.json", r#"{"model_type": "llama"}"#);
    folder.gemmc(&format!("{tune} config.json")).refuses("name an instance with --kernel");
}
