"""The kinds of workbook, one module each. `formats.xls` tells them apart."""
