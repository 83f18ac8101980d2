"""The chat of `trimtab run`: its turns, its commands, and the line on which they are typed."""
