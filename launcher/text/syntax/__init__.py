"""How models write their reasoning and their tool calls, as data. One entry gives both a parser and a grammar."""
