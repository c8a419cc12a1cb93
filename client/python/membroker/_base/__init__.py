"""The lowest layer: errors, enumerations, plain records, and the conversion of arguments."""
