/* Reads what the library hands to a program, so that the sanitizers see any of it that is wrong. */
#pragma once

#include <tpier.h>

void use_text(const char *text);
void use_tensor(const tpier_tensor *tensor);
void use_record(const tpier_record *record);
