"""Small, randomly initialized configurations of `transformers` models, with all randomness off."""

import copy

import torch
import transformers

WAVE = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "conv_dim": (8, 8, 8),
    "conv_kernel": (10, 3, 2),
    "conv_stride": (5, 2, 2),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
    "vocab_size": 9,
    "mask_time_prob": 0.0,
}
_TEXT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_STABLE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
CODEC = {"num_filters": 4, "hidden_size": 8, "upsampling_ratios": [4, 2], "codebook_size": 16}

# The shapes of three samples, and their variable dimensions.
WAVES = [(1203,), (700,), (951,)], (0,)
CHANNELS = [(1, 400), (1, 203), (1, 331)], (1,)
FRAMES = [(41, 8), (20, 8), (33, 8)], (0,)
IMAGES = [(3, 67, 45), (3, 40, 70), (3, 51, 52)], (1, 2)
TILES = [(3, 64, 96), (3, 96, 32), (3, 32, 64)], (1, 2)

# name: (class, inputs, configuration)
ARCHITECTURES = {
    "wav2vec2": ("Wav2Vec2ForCTC", WAVES, WAVE),
    "wav2vec2, eager attention": (
        "Wav2Vec2ForCTC",
        WAVES,
        WAVE | {"attn_implementation": "eager"},
    ),
    "wav2vec2, layer norm": ("Wav2Vec2ForSequenceClassification", WAVES, WAVE | _STABLE),
    "wav2vec2, x-vector": (
        "Wav2Vec2ForXVector",
        WAVES,
        WAVE | {"tdnn_dim": (8,) * 5, "xvector_output_dim": 8},
    ),
    "HuBERT": ("HubertForCTC", WAVES, WAVE),
    "WavLM": ("WavLMForCTC", WAVES, WAVE),
    "data2vec audio": ("Data2VecAudioForCTC", WAVES, WAVE | {"num_conv_pos_embeddings": 2}),
    "UniSpeech-SAT": ("UniSpeechSatForCTC", WAVES, WAVE),
    "SEW": ("SEWForCTC", WAVES, WAVE),
    "SEW-D": ("SEWDForCTC", WAVES, WAVE),
    "wav2vec2-Conformer, rotary": (
        "Wav2Vec2ConformerForCTC",
        WAVES,
        WAVE | {"position_embeddings_type": "rotary"},
    ),
    "wav2vec2-Conformer, relative": ("Wav2Vec2ConformerForCTC", WAVES, WAVE),
    "w2v-BERT": (
        "Wav2Vec2BertForCTC",
        FRAMES,
        _TEXT | {"feature_projection_input_dim": 8, "vocab_size": 9, "mask_time_prob": 0.0},
    ),
    "Speech2Text encoder": (
        "Speech2TextModel.encoder",
        FRAMES,
        {
            "d_model": 16,
            "encoder_layers": 2,
            "decoder_layers": 1,
            "encoder_ffn_dim": 24,
            "input_feat_per_channel": 8,
            "conv_channels": 16,
        },
    ),
    "Moonshine encoder": (
        "MoonshineModel.encoder",
        ([(4000,), (2500,), (3111,)], (0,)),
        {
            "hidden_size": 32,
            "intermediate_size": 24,
            "encoder_num_hidden_layers": 2,
            "decoder_num_hidden_layers": 1,
            "encoder_num_attention_heads": 2,
        },
    ),
    "Parakeet encoder": (
        "ParakeetEncoder",
        FRAMES,
        _TEXT | {"num_mel_bins": 8, "subsampling_conv_channels": 4},
    ),
    "EnCodec encoder": ("EncodecModel.encoder", CHANNELS, CODEC),
    "EnCodec decoder": ("EncodecModel.decoder", ([(8, 21), (8, 9), (8, 14)], (1,)), CODEC),
    "DAC encoder": (
        "DacModel.encoder",
        CHANNELS,
        {"encoder_hidden_size": 4, "downsampling_ratios": [2, 4], "decoder_hidden_size": 16},
    ),
    "HiFi-GAN": ("SpeechT5HifiGan", FRAMES, {"model_in_dim": 8, "upsample_initial_channel": 16}),
    "ResNet": ("ResNetForImageClassification", IMAGES, _STAGES | {"embedding_size": 8}),
    "RegNet": (
        "RegNetForImageClassification",
        IMAGES,
        _STAGES | {"embedding_size": 8, "groups_width": 4},
    ),
    "ConvNeXt": ("ConvNextForImageClassification", IMAGES, _STAGES | {"num_stages": 2}),
    "ConvNeXt V2": ("ConvNextV2ForImageClassification", IMAGES, _STAGES | {"num_stages": 2}),
    "BiT": (
        "BitForImageClassification",
        IMAGES,
        {"hidden_sizes": [32, 64], "depths": [1, 1], "embedding_size": 8, "num_groups": 2},
    ),
    "MobileNetV2": (
        "MobileNetV2ForImageClassification",
        IMAGES,
        {"depth_multiplier": 0.25, "tf_padding": False},
    ),
    "MobileNetV2, TensorFlow padding": (
        "MobileNetV2ForImageClassification",
        IMAGES,
        {"depth_multiplier": 0.25},
    ),
    "EfficientNet": (
        "EfficientNetForImageClassification",
        IMAGES,
        {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    ),
    "PoolFormer": ("PoolFormerForImageClassification", IMAGES, _STAGES | {"num_encoder_blocks": 2}),
    "SegFormer": (
        "SegformerForImageClassification",
        IMAGES,
        _STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [2, 1]},
    ),
    "SegFormer, segmentation head": (
        "SegformerForSemanticSegmentation",
        IMAGES,
        _STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [2, 1]},
    ),
    "PVTv2": (
        "PvtV2ForImageClassification",
        IMAGES,
        _STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [2, 1]},
    ),
    "GLPN encoder": (
        "GLPNModel",
        IMAGES,
        _STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [2, 1]},
    ),
    "FocalNet": ("FocalNetForImageClassification", TILES, _STAGES | {"embed_dim": 8}),
    "FocalNet, any size": ("FocalNetForImageClassification", IMAGES, _STAGES | {"embed_dim": 8}),
    "SwiftFormer": (
        "SwiftFormerForImageClassification",
        IMAGES,
        {"depths": [1, 1], "embed_dims": [8, 16], "downsamples": [True, True]},
    ),
    "CvT": ("CvtForImageClassification", IMAGES, {"embed_dim": [8, 12, 12], "depth": [1, 2, 3]}),
    "MobileViT": (
        "MobileViTForImageClassification",
        TILES,
        {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7},
    ),
    "Swin": (
        "SwinForImageClassification",
        TILES,
        {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
    ),
    "DINOv2": ("Dinov2Model", IMAGES, _TEXT | {"patch_size": 8}),
}

TOKENS = [(13,), (5,), (9,)], (0,)
VECTORS = [(21, 16), (9, 16), (14, 16)], (0,)
VARIATES = [(16, 5), (16, 2), (16, 3)], (1,)
WORDS = _TEXT | {"vocab_size": 30, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = WORDS | {"num_key_value_heads": 1, "head_dim": 8}
SEQ2SEQ = {
    "d_model": 16,
    "encoder_layers": 2,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
}
_SERIES = SEQ2SEQ | {
    "prediction_length": 8,
    "context_length": 24,
    "input_size": 1,
    "lags_sequence": list(range(1, 15)),
}
_PATCHES = {"context_length": 16, "patch_length": 4, "patch_stride": 4, "d_model": 8}
_RESNET = {"model_type": "resnet", "embedding_size": 8, "out_features": ["stage2"]} | _STAGES
_OWN_BACKBONE = {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
VIT = _TEXT | {"patch_size": 8, "image_size": 32}
_RESIZED = {"interpolate_pos_encoding": True}

# Models that no rule was written for. (class, inputs, configuration, how it is called)
OTHERS = {
    "BERT": ("BertModel", TOKENS, WORDS),
    "RoBERTa": ("RobertaForSequenceClassification", TOKENS, WORDS),
    "DeBERTa v2": (
        "DebertaV2Model",
        TOKENS,
        WORDS | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    ),
    "MPNet": ("MPNetModel", TOKENS, WORDS),
    "ModernBERT": (
        "ModernBertModel",
        TOKENS,
        WORDS | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    ),
    "ConvBERT": ("ConvBertModel", TOKENS, WORDS | {"embedding_size": 16}),
    "FNet": ("FNetModel", TOKENS, WORDS),
    "XLNet": (
        "XLNetModel",
        TOKENS,
        {"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 24, "vocab_size": 30},
    ),
    "GPT-2": ("GPT2LMHeadModel", TOKENS, WORDS),
    "Llama": ("LlamaForCausalLM", TOKENS, LLAMA),
    "Gemma 2": ("Gemma2ForSequenceClassification", TOKENS, LLAMA | {"sliding_window": 4}),
    "Mixtral": (
        "MixtralForCausalLM",
        TOKENS,
        LLAMA | {"num_local_experts": 3, "experts_implementation": "eager"},
    ),
    "BLOOM": ("BloomForCausalLM", TOKENS, WORDS),
    "Mamba": ("MambaForCausalLM", TOKENS, WORDS | {"state_size": 4}),
    "T5": (
        "T5ForConditionalGeneration",
        TOKENS,
        WORDS | {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 2, "decoder_start_token_id": 0},
        "decoder_input_ids",
    ),
    "BART": ("BartForConditionalGeneration", TOKENS, SEQ2SEQ | {"vocab_size": 30}),
    "SpeechT5 encoder": ("SpeechT5ForSpeechToText.speecht5.encoder", WAVES, WAVE | SEQ2SEQ),
    "UniSpeech": ("UniSpeechForCTC", WAVES, WAVE),
    "Mimi encoder": (
        "MimiModel.encoder",
        CHANNELS,
        CODEC
        | _TEXT
        | {
            "num_key_value_heads": 2,
            "upsample_groups": 16,
            "codebook_dim": 8,
            "vector_quantization_hidden_dimension": 8,
        },
    ),
    "SeamlessM4T v2 speech encoder": (
        "SeamlessM4Tv2ForSpeechToText.speech_encoder",
        FRAMES,
        SEQ2SEQ
        | {
            "hidden_size": 16,
            "vocab_size": 30,
            "feature_projection_input_dim": 8,
            "speech_encoder_layers": 2,
            "speech_encoder_attention_heads": 2,
            "speech_encoder_intermediate_size": 24,
            "speech_encoder_chunk_size": 16,
        },
    ),
    "ViT": ("ViTModel", IMAGES, VIT, _RESIZED),
    "BEiT": ("BeitModel", IMAGES, VIT | {"use_relative_position_bias": True}),
    "CLIP's vision tower": ("CLIPVisionModel", IMAGES, VIT, _RESIZED),
    "YOLOS": (
        "YolosForObjectDetection",
        IMAGES,
        VIT | {"image_size": [32, 32], "num_detection_tokens": 3},
    ),
    "DETR": (
        "DetrForObjectDetection",
        IMAGES,
        SEQ2SEQ | {"backbone_config": _RESNET, "num_queries": 4} | _OWN_BACKBONE,
    ),
    "Swin v2": (
        "Swinv2Model",
        IMAGES,
        {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
    ),
    "UPerNet": (
        "UperNetForSemanticSegmentation",
        IMAGES,
        {
            "backbone_config": _RESNET | {"out_features": ["stage1", "stage2"]},
            "hidden_size": 8,
            "use_auxiliary_head": False,
        },
    ),
    "PatchTSMixer": ("PatchTSMixerModel", VARIATES, _PATCHES | {"num_layers": 1}),
    "Time Series Transformer encoder": (
        "TimeSeriesTransformerModel.encoder",
        VECTORS,
        _SERIES,
        "inputs_embeds",
    ),
    "Informer encoder": (
        "InformerModel.encoder",
        VECTORS,
        _SERIES | {"attention_type": "full"},
        "inputs_embeds",
    ),
}


def call(name, model, x):
    """The model's main output."""
    (how,) = (ARCHITECTURES | OTHERS)[name][3:] or ({},)
    if how == "inputs_embeds":
        return main_output(model(inputs_embeds=x))
    return main_output(model(x, **({how: x[:, 1:]} if isinstance(how, str) else how)))


def build(name):
    """The model in float64, three samples for it, and their variable dimensions."""
    path, inputs, options = (ARCHITECTURES | OTHERS)[name][:3]
    shapes, dims = inputs
    kind, _, part = path.partition(".")
    kind = getattr(transformers, kind)
    config = kind.config_class(**copy.deepcopy(options))
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    torch.manual_seed(0)
    model = kind(config).get_submodule(part).double().eval()
    with torch.no_grad():  # fresh gates and biases are 0, and would hide a leak
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    if inputs is TOKENS:
        return model, [torch.randint(3, 30, shape) for shape in shapes], dims
    return model, [torch.randn(shape, dtype=torch.float64) for shape in shapes], dims


def small(kind, **options):
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    return kind(kind.config_class(**copy.deepcopy(options))).double().eval()


def main_output(output):
    return output if isinstance(output, torch.Tensor) else output[0]
