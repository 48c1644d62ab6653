# shellcheck shell=bash
# Completion for tpier, which works out and quotes the candidates. They are never evaluated here.

_tpier() {
    local candidates

    candidates=$("${1/#\~\//$HOME/}" --complete "${COMP_LINE:0:COMP_POINT}" "$2" 2>/dev/null)
    case $? in
    0) [[ -z $candidates ]] || mapfile -t COMPREPLY <<<"$candidates" ;;
    3) compopt -o default ;;
    esac
    [[ ${COMPREPLY[0]-} != */ ]] || compopt -o nospace
}

complete -F _tpier tpier
