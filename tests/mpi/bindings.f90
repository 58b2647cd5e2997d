! The same collectives through each of MPI's three Fortran bindings. BINDING is 77, 90 or 8.
program bindings
#if BINDING == 8
    use mpi_f08
    implicit none
    type(MPI_Request) :: request
    type(MPI_Comm) :: team
#else
#if BINDING == 90
    use mpi
    implicit none
#else
    implicit none
    include 'mpif.h'
#endif
    integer :: request, team
#endif
    integer :: me, ranks, error, rank, everyone(8)
    double precision, asynchronous :: total(3)

    call MPI_Init(error)
    call MPI_Comm_dup(MPI_COMM_WORLD, team, error)
    call MPI_Comm_rank(team, me, error)
    call MPI_Comm_size(team, ranks, error)

    call MPI_Barrier(team, error)
    total = me + 1
    call MPI_Iallreduce(MPI_IN_PLACE, total, 3, MPI_DOUBLE_PRECISION, MPI_SUM, team, request, error)
    call MPI_Wait(request, MPI_STATUS_IGNORE, error)
    if (any(total /= ranks * (ranks + 1) / 2)) error stop 'sum'
    call MPI_Allgather(me, 1, MPI_INTEGER, everyone, 1, MPI_INTEGER, team, error)
    if (any(everyone(:ranks) /= [(rank, rank = 0, ranks - 1)])) error stop 'allgather'
    rank = me
    call MPI_Bcast(rank, 1, MPI_INTEGER, 1, team, error)
    if (rank /= 1) error stop 'bcast'

    if (me == 0) print '(a)', 'expected 4'
    call MPI_Comm_free(team, error)
    call MPI_Finalize(error)
end program
