"""An answer as one stream of events, which every protocol only spells out.

The events are a pure function of a `PreparedCall` and its tokens. So another router can replay them from a `Record`,
and a client can have them replayed from the tokens that it has.
"""
