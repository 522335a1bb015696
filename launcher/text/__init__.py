"""Text to tokens and back: tokenizers, chat templates, grammars and tool calls. Nothing here knows of a protocol."""
