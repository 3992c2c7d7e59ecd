"""Limits, each far above real use. A call past one is refused before any work is done."""

MAX_TOKENS = 1 << 24  # In one conversation.
MAX_TOKEN_ID = (1 << 32) - 1
MAX_MEDIA = 1 << 16  # Images in one conversation.
MAX_PARTS = 4096  # In a layout's `per_token`, and again in its `per_state`.
MAX_TOKEN_BYTES = 1 << 26  # One row of each part together.
MAX_STATE_BYTES = 1 << 36
MAX_ROW_RATE = 1 << 12  # Tokens per row, which is a part's `every`.
MAX_BLOCK_BYTES = 1 << 30
MAX_TIER_BYTES = 1 << 50
MAX_CONFIG_BYTES = 1 << 20
MAX_BODY_BYTES = 100 << 20  # Of a request to `serve`.
