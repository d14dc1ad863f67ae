"""What every other folder rests on: identifiers, files, units and limits."""
